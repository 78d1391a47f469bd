"""The recipes that run unmodified, and the text that their models generate."""

import json
import shutil

import pytest
import torch
import transformers
from program import ROOT, run_program
from runs import DEVICE, load_exported_model, read_jsonl

STORIES = ROOT / "recipes/stories-small.yaml"
# Replaces the hub model.
TINY = [
    "model.from=",
    "model.set={model_type: gpt2, n_embd: 64, n_head: 2, n_layer: 2}",
    "tokenizer=bytes",
    "optimizer.lr=5e-3",
    f"train.device={DEVICE}",
]


@pytest.mark.parametrize("name", ["gptj", "t5", "sahajbert", "stories"])
def test_a_small_recipe_learns_and_resumes_exactly(name, training_run):
    steps = 400 if name == "sahajbert" else 60
    command = ["train", ROOT / f"recipes/{name}-small.yaml", f"train.steps={steps}", "log.every=1"]
    command += TINY if name == "stories" else [f"train.device={DEVICE}", "schedule.warmup=10"]
    command += [] if name == "stories" else ["train.batch=4"]
    uninterrupted = training_run.directory / "uninterrupted"
    command.append(f"checkpoint.keep_every={steps - 9}")
    run_program(*command, f"output={uninterrupted}")
    first, *_, last = (line["sets"] for line in read_jsonl(uninterrupted / "validation.jsonl"))
    assert all(last[name]["loss"] < 0.8 * first[name]["loss"] for name in first)

    # The state after a kill just before the last checkpoint.
    ignored = shutil.ignore_patterns("model", "best", f"step-{steps}")
    shutil.copytree(uninterrupted, training_run.output, ignore=ignored)
    assert (
        f"resuming from step {steps - 9}"
        in run_program(*command, f"output={training_run.output}").stderr
    )
    training_run.assert_same_run(uninterrupted)


def test_outline_tokens_are_forced_after_each_trigger_token(training_run):
    """The model memorizes stories in which each paragraph is its keyword."""
    words = ["fox", "owl", "bee", "yak"]
    records = [{"prompt": "Go.", "story": f"{a}\n\n{b}"} for a in words for b in words]
    training_run.corpus.write_text("".join(json.dumps(record) + "\n" for record in records))
    run_program(
        *(
            "train",
            STORIES,
            *TINY,
            f"data={{train: {training_run.corpus}, length: 64, holdout: 0}}",
        ),
        *("first_stage={share: 0, batch: auto, length: auto}", "train={steps: 400, batch: 4}"),
        *("model.dropout=0", "sample.tokens=0", f"output={training_run.output}"),
    )
    command = ["generate", training_run.output, "--prompt=Go.", "--greedy", "--precision=fp32"]
    command += ["--outline= owl,", "--outline=yak"]
    assert run_program(*command).stdout == "Go.\n\nowl\n\nyak\n"

    tokenizer = transformers.AutoTokenizer.from_pretrained(training_run.output / "model")
    ids = json.loads(run_program(*command, "--json").stdout)["ids"]
    assert tokenizer.decode(ids) == "owl<|startofcond|>yak<|endofcond|>yak<|endoftext|>"
    prompt = tokenizer.encode("<|startoftext|>Go.<|startofcond|>owl<|endofcond|><|endoftext|>")
    argmax_ids = (
        load_exported_model(training_run.output / "model")(torch.tensor([prompt + ids]))
        .logits[0]
        .argmax(-1)
    )
    assert argmax_ids[-5:-1].tolist() == ids[-4:]
    assert json.loads(run_program(*command, "--json", "--max-tokens=5").stdout)["ids"] == ids[:5]


def test_an_outline_needs_the_story_objective(training_run):
    training_run.train("train.steps=1")
    completed = run_program("generate", training_run.output, "--prompt=a", "--outline=b", status=2)
    assert "data.objective=story" in completed.stderr
