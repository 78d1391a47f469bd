"""Small models, corpora and recipes for the tests that train."""

import json
import os
import random
from pathlib import Path

import torch
import transformers
from program import run_program
from safetensors.torch import load_file

DEVICE = os.environ.get("TANDEM_TEST_DEVICE", "cpu")
if DEVICE != "cpu":
    os.environ |= {"TANDEM_SHARE_GPUS": "1", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
# For runs that split a batch differently: on a GPU that changes LibTorch's attention masks.
LAYOUT_INDEPENDENT_DROPOUT = f"model.dropout={0.1 if DEVICE == 'cpu' else 0}"
EOS_TOKEN_ID = 256  # of the `bytes` tokenizer
NO_DROPOUT = {"embd_pdrop": 0.0, "attn_pdrop": 0.0, "resid_pdrop": 0.0}
SMALL_GPT2 = {"vocab_size": 257, "n_positions": 64, "n_embd": 48, "n_layer": 2, "n_head": 2}


def save_random_gpt2(directory, **settings):
    """Saves a GPT-2 with noise on every weight, so that no initial 0 or 1 can hide an error."""
    torch.manual_seed(0)
    config = {
        **SMALL_GPT2,
        **NO_DROPOUT,
        "bos_token_id": EOS_TOKEN_ID,
        "eos_token_id": EOS_TOKEN_ID,
        **settings,
    }
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**config))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    model.save_pretrained(directory)
    return model.eval()


def load_exported_model(directory):
    """Loads an exported model, and asserts that no tensor is missing or unexpected."""
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        directory, output_loading_info=True
    )
    assert not any(report.values()), report
    return model.eval()


def make_sentences(count, seed=0):
    words = ["the", "a", "cat", "dog", "sees", "likes", "small", "red", "ball", "and", "runs"]
    rng = random.Random(seed)
    return [" ".join(rng.choices(words, k=rng.randint(1, 9))) + "." for _ in range(count)]


def write_jsonl(path, texts):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def compute_mean_loss(model, documents):
    """Returns the mean loss over all targets of `documents`, with one forward pass for each."""
    total = sum(
        torch.nn.functional.cross_entropy(
            model(ids[None, :-1]).logits[0].double(), ids[1:], reduction="sum"
        )
        for ids in (torch.tensor(ids, device=model.device) for ids in documents)
    )
    return total / sum(len(ids) - 1 for ids in documents)


def compute_relative_error(actual, expected):
    actual, expected = actual.double().cpu(), expected.double().cpu()
    return ((actual - expected).norm() / expected.norm()).item()


def load_weights(directory):
    files = sorted(directory.glob("model*.safetensors"))
    return {name: value for file in files for name, value in load_file(file).items()}


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


class TrainingRun:
    """A recipe for a small model with dropout, with its data and output in `directory`."""

    def __init__(self, directory):
        self.directory = directory
        self.config = directory / "config.json"
        self.config.write_text(json.dumps({"model_type": "gpt2", **SMALL_GPT2}))
        self.corpus = write_jsonl(directory / "corpus.jsonl", make_sentences(200))
        self.output = directory / "run"
        self.recipe = directory / "recipe.yaml"
        self.recipe.write_text(
            f"model: {{config: {self.config}}}\n"
            f"data: {{train: {self.corpus}, length: 32}}\n"
            f"train: {{steps: 6, batch: 4, device: {DEVICE}}}\n"
            "log: {every: 1}\n"
            f"output: {self.output}\n"
        )

    def train(self, *arguments, **options):
        return run_program("train", self.recipe, *arguments, **options)

    def read_metrics(self, output=None):
        return read_jsonl((output or self.output) / "metrics.jsonl")

    def list_checkpoint_steps(self):
        return sorted(int(path.name[5:]) for path in self.output.glob("checkpoints/step-*[0-9]"))

    def assert_same_run(self, expected_output):
        """Compares the weights and losses: exactly on a CPU, and up to rounding on a GPU."""
        files = [
            sorted(directory.glob("model/*.safetensors"))
            for directory in (self.output, expected_output)
        ]
        assert files[0]
        actual, expected = self.read_metrics(), self.read_metrics(expected_output)
        assert [line["step"] for line in actual] == [line["step"] for line in expected]
        if DEVICE == "cpu":
            assert [*map(Path.read_bytes, files[0])] == [*map(Path.read_bytes, files[1])]
            assert [line["loss"] for line in actual] == [line["loss"] for line in expected]
        else:
            flat = [torch.cat([t.flatten() for t in load_file(file).values()]) for [file] in files]
            assert compute_relative_error(*flat) < 5e-3
            assert (
                max(abs(a["loss"] - b["loss"]) for a, b in zip(actual, expected, strict=True))
                < 5e-3
            )
