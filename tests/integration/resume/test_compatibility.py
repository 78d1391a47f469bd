"""Runs that Tandem 0.2.0 left unfinished resume with the losses that it logged."""

import json
import shutil

import peft
import pytest
from program import ROOT, run_program
from runs import DEVICE, read_jsonl
from tiny_models import assert_same_logits, load_model


def resume_fixture_run(name, tmp_path, *arguments):
    directory = shutil.copytree(ROOT / "tests/fixtures/checkpoints" / name, tmp_path / name)
    log = run_program(
        "train", "recipe.yaml", f"train.device={DEVICE}", *arguments, cwd=directory
    ).stderr
    assert "resuming from step 3" in log
    return directory


def read_losses(file):
    return {
        line["step"]: line["sets"]["holdout"]["loss"] if "sets" in line else line["loss"]
        for line in read_jsonl(file)
    }


@pytest.mark.parametrize("name", ["holdout", "lora", "misread-files"])
def test_a_fixture_run_resumes_with_the_same_losses(name, tmp_path):
    directory = resume_fixture_run(name, tmp_path)
    # Again from a checkpoint that this version wrote.
    shutil.rmtree(directory / "run/checkpoints/step-8")
    log = run_program(
        "train", directory / "recipe.yaml", f"train.device={DEVICE}", cwd=directory
    ).stderr
    assert "resuming from step 6" in log
    for kind in ("metrics", "validation"):
        expected = read_losses(directory / f"expected-{kind}.jsonl")
        assert read_losses(directory / f"run/{kind}.jsonl") == pytest.approx(expected, abs=1e-4)


def test_the_lora_fixture_resumes_by_another_path_and_exports_its_adapter(tmp_path):
    directory = resume_fixture_run("lora", tmp_path, f"model.from={tmp_path / 'lora/base'}")
    config = json.loads((directory / "run/adapter/adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == str(directory / "base")
    adapted = peft.PeftModel.from_pretrained(
        load_model(directory / "base"), directory / "run/adapter"
    )
    assert_same_logits(adapted, load_model(directory / "run/model"))


def test_the_lora_fixture_checkpoint_exports_with_its_adapter(tmp_path):
    checkpoint = ROOT / "tests/fixtures/checkpoints/lora/run/checkpoints/step-3"
    run_program("export", checkpoint, tmp_path / "exported")
    assert_same_logits(load_model(tmp_path / "exported"), load_model(checkpoint))
