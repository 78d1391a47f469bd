"""A run resumes after kills, signals, full disks and corruption."""

import json
import os
import random
import resource
import shutil
import signal
import time

import pytest
from processes import start_training, wait_for_steps
from program import ROOT
from runs import (
    DEVICE,
    load_exported_model,
    make_sentences,
    read_jsonl,
    save_random_gpt2,
    write_jsonl,
)


def test_a_run_resumes_exactly_after_random_kills(training_run):
    # More than one epoch, so that kills also occur during checkpoints and validations.
    arguments = ["train={steps: 120, micro_batch: 3}", "checkpoint={every: 3, keep_last: 1}"]
    arguments.append("optimizer.lr=2e-4")
    training_run.train(*arguments, f"output={training_run.directory / 'uninterrupted'}")
    rng, kill_count = random.Random(0), 0
    while True:
        with start_training(training_run, *arguments) as process:
            wait_for_steps(process, rng.randint(0, 16 if DEVICE == "cpu" else 60))
            time.sleep(rng.uniform(0, 0.02))
            process.kill()
            if process.wait() == 0 or (training_run.output / "model").exists():
                break
            assert process.returncode == -signal.SIGKILL, process.stderr.read()
            kill_count += 1
    assert kill_count >= 2
    training_run.train(*arguments)
    training_run.assert_same_run(training_run.directory / "uninterrupted")
    assert [line["step"] for line in training_run.read_metrics()] == list(range(1, 121))
    validated = [line["step"] for line in read_jsonl(training_run.output / "validation.jsonl")]
    assert validated == list(range(0, 121, 3))


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_the_last_step(training_run, stop_signal):
    arguments = ["train={steps: 300, precision: fp32}", "optimizer.lr=3e-4"]
    training_run.train(*arguments, f"output={training_run.directory / 'uninterrupted'}")
    with start_training(training_run, *arguments) as process:
        wait_for_steps(process, 3)
        process.send_signal(stop_signal)
        process.stderr.read()
        assert process.wait() == 128 + stop_signal
    assert training_run.list_checkpoint_steps() == [training_run.read_metrics()[-1]["step"]]
    assert not (training_run.output / "model").exists()
    training_run.train(*arguments)
    training_run.assert_same_run(training_run.directory / "uninterrupted")


@pytest.mark.parametrize("precision", ["bf16", "fp16", "fp32"])
@pytest.mark.parametrize("length", ["steps", "epochs"])
def test_an_extended_run_equals_a_longer_run(training_run, precision, length):
    write_jsonl(training_run.corpus, make_sentences(30))
    arguments = [
        f"train={{batch: 1, precision: {precision}}}",
        "schedule={name: constant, warmup: 1}",
        "optimizer.lr=2e-4",  # a high learning rate amplifies a GPU's rounding errors
    ]
    training_run.train(
        *arguments, f"train.{length}=2", f"output={training_run.directory / 'uninterrupted'}"
    )
    training_run.train(*arguments, f"train.{length}=1")
    (training_run.output / "model/README.md").write_text("user notes")
    training_run.train(*arguments, f"train.{length}=2")
    training_run.assert_same_run(training_run.directory / "uninterrupted")
    assert (training_run.output / "model/README.md").read_text() == "user notes"


def test_rerunning_a_finished_run_adds_no_steps(training_run):
    training_run.train()
    before = training_run.read_metrics()
    training_run.train()
    training_run.recipe = training_run.output / "recipe.yaml"
    assert "ended at step 6" in training_run.train().stderr
    assert training_run.read_metrics() == before


def test_changes_are_listed_and_need_a_flag(training_run):
    training_run.train()
    before = training_run.read_metrics()
    write_jsonl(training_run.corpus, make_sentences(200, seed=1))
    training_run.config.write_text(
        training_run.config.read_text().replace("{", '{"attn_pdrop": 0.2, ')
    )
    arguments = ["train.steps=9", "optimizer.lr=1e-3", "log.every=1", "train.micro_batch=1"]
    message = training_run.train(*arguments, status=2).stderr
    listed = [line.split(" was ")[0].strip() for line in message.splitlines() if " was " in line]
    assert listed == ["config.json's attn_pdrop", "optimizer.lr", "the training data"]
    assert training_run.read_metrics() == before
    training_run.train(*arguments, "--allow-changes")
    assert training_run.read_metrics()[:6] == before
    assert len(training_run.read_metrics()) == 9
    assert "past the end" in training_run.train("--allow-changes", status=2).stderr


def test_a_run_resumes_with_moved_data_and_a_deleted_source_model(training_run):
    save_random_gpt2(training_run.directory / "start")
    arguments = [f"model.from={training_run.directory / 'start'}", "tokenizer=bytes"]
    training_run.train(*arguments)
    shutil.rmtree(training_run.directory / "start")
    moved = training_run.corpus.rename(training_run.directory / "moved.jsonl")
    training_run.train(*arguments, f"data.train={moved}", "train.steps=8")
    assert training_run.list_checkpoint_steps()[-1] == 8


def test_restart_moves_the_previous_run_to_a_subdirectory(training_run):
    training_run.train()
    weights = (training_run.output / "model/model.safetensors").read_bytes()
    training_run.train("--restart", "data.train=missing.txt", status=2)
    assert training_run.list_checkpoint_steps() == [6]
    training_run.train("--restart", f"model.from={training_run.output / 'model'}", "train.steps=2")
    assert training_run.list_checkpoint_steps() == [2]
    assert len(training_run.read_metrics()) == 2
    assert (training_run.output / "previous-1/model/model.safetensors").read_bytes() == weights
    assert (training_run.output / "previous-1/checkpoints/step-6/state.json").exists()


def test_a_model_without_checkpoints_is_not_overwritten(training_run):
    training_run.train()
    shutil.rmtree(training_run.output / "checkpoints")
    assert "--restart" in training_run.train(status=2).stderr


def test_two_runs_cannot_share_an_output_directory(training_run):
    with start_training(training_run, "train.steps=1000000") as process:
        wait_for_steps(process, 1)
        assert "another run is using" in training_run.train("--restart", status=2).stderr
        assert process.poll() is None


def test_rotation_keeps_the_last_the_milestones_and_the_best(training_run):
    # This text is unlike the training data, so its loss soon increases.
    other = write_jsonl(training_run.directory / "other.jsonl", ["the 0123456789 QWXZ"] * 4)
    training_run.train(
        "train.steps=101",
        f"data.validation={other}",
        "checkpoint={every: 9, keep_last: 2, keep_every: 50}",
        "eval.every=2",
    )
    lines = read_jsonl(training_run.output / "validation.jsonl")[1:]
    best = min(lines, key=lambda line: line["sets"]["validation"]["loss"])["step"]
    assert best < 100
    assert training_run.list_checkpoint_steps() == sorted({best, 50, 100, 101})
    assert (training_run.output / "best").resolve().name == f"step-{best}"
    load_exported_model(training_run.output / "best")


@pytest.mark.parametrize("name", ["model.safetensors", "optimizer.safetensors", "state.json"])
def test_a_corrupt_checkpoint_is_reported_kept_and_skipped(training_run, name):
    training_run.train("checkpoint.every=3", f"output={training_run.directory / 'uninterrupted'}")
    shutil.copytree(training_run.directory / "uninterrupted", training_run.output, symlinks=True)

    def corrupt_checkpoint(step):
        file = training_run.output / f"checkpoints/step-{step}" / name
        content = bytearray(file.read_bytes())
        content[content.rindex(b'"step": ') + 8 if name == "state.json" else -5] ^= 1
        file.write_bytes(content)

    corrupt_checkpoint(6)
    log = training_run.train("checkpoint.every=3").stderr
    assert f"step-6 is corrupt: {name}" in log
    assert "resuming from step 3" in log
    assert (training_run.output / "checkpoints/step-6.damaged-1" / name).exists()
    training_run.assert_same_run(training_run.directory / "uninterrupted")
    corrupt_checkpoint(6)
    corrupt_checkpoint(3)
    assert "step-3 is corrupt" in training_run.train(status=2).stderr


@pytest.mark.parametrize("limit", [3_000, 100_000, 400_000])
@pytest.mark.parametrize("every", [2, 0], ids=["background", "final"])
def test_a_failed_write_ends_the_run_and_loses_no_checkpoint(training_run, limit, every):
    def limit_file_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))

    arguments = ["schedule.name=constant", f"checkpoint={{every: {every}, keep_last: 1}}"]
    training_run.train(*arguments, "train.steps=3")
    kept = training_run.list_checkpoint_steps()
    assert (
        "cannot write"
        in training_run.train(*arguments, status=1, preexec_fn=limit_file_size).stderr
    )
    assert training_run.list_checkpoint_steps() == kept
    training_run.train(*arguments)
    training_run.train(*arguments, f"output={training_run.directory / 'uninterrupted'}")
    training_run.assert_same_run(training_run.directory / "uninterrupted")


def test_non_finite_steps_are_logged_and_stop_the_run(training_run):
    arguments = [
        "checkpoint.every=1",
        "schedule={name: constant, warmup: 0}",
        "train.max_skipped=5",
    ]
    training_run.train(*arguments)
    completed = training_run.train(
        *arguments, "optimizer.lr=1e30", "train.steps=50", "--allow-changes", status=1
    )
    assert "5 consecutive steps" in completed.stderr
    assert [line.get("skipped") for line in training_run.read_metrics()[-6:]] == [None] + 5 * [True]
    assert 6 in training_run.list_checkpoint_steps()


def test_rotation_orders_by_step_and_not_by_name_or_mtime(training_run):
    arguments = ["checkpoint={every: 1, keep_best: false}", "schedule.name=constant"]
    training_run.train(*arguments, "train.steps=10")
    assert training_run.list_checkpoint_steps() == [8, 9, 10]
    for age, step in enumerate(training_run.list_checkpoint_steps()):
        os.utime(training_run.output / f"checkpoints/step-{step}", (0, 4e9 - age * 1e9))
    log = training_run.train(*arguments, "train.steps=11", "checkpoint.keep_last=2").stderr
    assert "resuming from step 10" in log
    assert training_run.list_checkpoint_steps() == [10, 11]


def test_a_checkpoint_in_a_newer_format_is_rejected_and_kept(training_run):
    training_run.train()
    state = training_run.output / "checkpoints/step-6/state.json"
    state.write_text(json.dumps({**json.loads(state.read_text()), "format": 999}))
    assert "newer Tandem" in training_run.train(status=2).stderr
    assert training_run.list_checkpoint_steps() == [6]


def test_the_format_1_fixture_resumes_with_the_same_losses(training_run):
    """The checkpoint fixtures are never regenerated: every later version must load them."""
    fixture_directory = ROOT / "tests/fixtures/checkpoints/format-1"
    shutil.copytree(fixture_directory, training_run.directory / "copy")
    training_run.recipe, training_run.output = "recipe.yaml", training_run.directory / "copy/run"
    training_run.train(f"train.device={DEVICE}", cwd=training_run.directory / "copy")
    expected = read_jsonl(fixture_directory / "expected-metrics.jsonl")
    assert [line["step"] for line in training_run.read_metrics()] == [
        line["step"] for line in expected
    ]
    assert [line["loss"] for line in training_run.read_metrics()] == pytest.approx(
        [line["loss"] for line in expected], abs=1e-4
    )


@pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")
def test_a_run_resumes_across_the_cpu_and_a_gpu(training_run):
    arguments = ["train.precision=fp32", "schedule.name=constant", "model.dropout=0"]
    training_run.train(*arguments, f"output={training_run.directory / 'uninterrupted'}")
    for steps, device in [(2, DEVICE), (4, "cpu"), (6, DEVICE)]:
        training_run.train(*arguments, f"train={{steps: {steps}, device: {device}}}")
    training_run.assert_same_run(training_run.directory / "uninterrupted")
