"""`tandem generate` against transformers."""

import json

import pytest
import torch
import transformers
from program import run_program
from runs import DEVICE, EOS_TOKEN_ID, save_random_gpt2


def generate(model, *arguments, precision="fp32"):
    completed = run_program(
        "generate", model, "--device", DEVICE, "--precision", precision, "--json", *arguments
    )
    return [json.loads(line) for line in completed.stdout.removesuffix("\n").split("\n")]


def generate_greedy(model, ids, count):
    output = model.generate(torch.tensor([ids]), max_new_tokens=count, do_sample=False)
    return output[0, len(ids) :].tolist()


@pytest.fixture(scope="module")
def small_model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("small")
    model = save_random_gpt2(directory / "bare")
    run_program("export", directory / "bare", directory / "model", "--tokenizer", "bytes")
    return model, directory / "model"


def test_greedy_gpt2_in_a_batch(gpt2):
    tokenizer = transformers.AutoTokenizer.from_pretrained(gpt2)
    model = transformers.GPT2LMHeadModel.from_pretrained(gpt2)
    prompts = ["The capital of France is", "日本語の", "A"]
    arguments = [f"--prompt={prompt}" for prompt in prompts]
    results = generate(gpt2, *arguments, "--greedy", "--max-tokens", 15)
    for prompt, result in zip(prompts, results, strict=True):
        assert result["ids"] == generate_greedy(model, tokenizer.encode(prompt), 15)
        assert result["text"] == tokenizer.decode(result["ids"], skip_special_tokens=True)


@pytest.mark.parametrize("batch", [1, 2, 16])
def test_uneven_prompts_each_stop_at_the_maximum_sequence_length(small_model, batch):
    model, directory = small_model
    prompts = ["one", "x" * 60, "", "y" * 64, "[a, longer prompt]", "{}"]
    arguments = [word for prompt in prompts for word in ("--prompt", prompt)]
    results = generate(directory, *arguments, "--greedy", "--max-tokens", 20, "--batch", batch)
    for prompt, result in zip(prompts, results, strict=True):
        ids = list(prompt.encode()) or [EOS_TOKEN_ID]
        assert result["ids"] == generate_greedy(model, ids, min(20, 65 - len(ids)))


def test_a_prompt_above_the_maximum_sequence_length_is_rejected(small_model):
    completed = run_program("generate", small_model[1], "--prompt", "x" * 65, status=2)
    assert "65 tokens" in completed.stderr
    assert not completed.stdout


def test_sample_frequencies_match_the_probabilities(small_model):
    model, directory = small_model
    arguments = ["--prompt", "ab", "--max-tokens", 1, "--samples", 4000, "--batch", 500]
    results = generate(directory, *arguments, "--top-k", 5, "--temperature", 0.3, "--seed", 1)
    counts = torch.tensor([result["ids"][0] for result in results]).bincount(minlength=257)
    top = model(torch.tensor([list(b"ab")])).logits[0, -1].topk(5)
    assert counts[top.indices].sum() == 4000
    expected = (top.values / 0.3).softmax(0)
    assert (counts[top.indices] / 4000).tolist() == pytest.approx(expected.tolist(), abs=0.03)


def test_streamed_text_matches_json_and_a_seed_reproduces_it(small_model):
    arguments = ["--prompt", "hé", "--top-k", 0, "--max-tokens", 40, "--seed"]
    (first,), (other,) = (
        generate(small_model[1], *arguments, 1),
        generate(small_model[1], *arguments, 2),
    )
    assert first["ids"] != other["ids"]
    completed = run_program(
        "generate", small_model[1], "--device", DEVICE, "--precision", "fp32", *arguments, 1
    )
    assert completed.stdout.splitlines() == f"hé{first['text']}\n".splitlines()


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_trained_model_generates_its_training_text_and_eos(training_run, precision):
    training_run.corpus.write_text('{"text": "the cat sat on the mat."}\n' * 40)
    training_run.train(
        f"train={{steps: 120, precision: {precision}}}",
        "data={length: 23, holdout: 0}",
        "model.dropout=0",
    )
    (result,) = generate(training_run.output, "--prompt", "the c", "--greedy", precision=precision)
    assert result == {"text": "at sat on the mat.", "ids": [*b"at sat on the mat.", EOS_TOKEN_ID]}
