"""A run never overwrites another run's files or the user's, and stays resumable."""

import ctypes
import json
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
import torch
from processes import list_descendants, start_training, wait_for_steps, wait_until
from program import BIN, DISABLED_COMPONENTS, measure_peak_memory, run_program
from runs import load_exported_model
from tiny_models import fine_tune, save_llama

UNBOUNDED_STEPS = ["train.steps=1000000", "schedule={name: constant, warmup: 0}", "train.threads=1"]


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize("action", ["rename", "delete"])
def test_a_run_writes_only_to_the_directory_that_it_locked(training_run, action):
    moved = training_run.directory / "moved"
    with start_training(
        training_run, *UNBOUNDED_STEPS, "checkpoint={keep_last: 1, keep_best: false}"
    ) as first:
        wait_for_steps(first, 2)
        first.send_signal(signal.SIGSTOP)
        training_run.output.rename(moved) if action == "rename" else shutil.rmtree(
            training_run.output
        )
        training_run.train("train.steps=1")
        expected = read_files(training_run.output)
        first.send_signal(signal.SIGTERM)
        first.send_signal(signal.SIGCONT)
        log = first.communicate()[1]
    assert read_files(training_run.output) == expected
    if action == "rename":
        assert first.returncode == 128 + signal.SIGTERM
        assert (
            moved / f"checkpoints/step-{training_run.read_metrics(moved)[-1]['step']}/state.json"
        ).exists()
    else:
        assert first.returncode == 1 and "was deleted" in log


def test_a_lock_file_does_not_make_a_directory_a_run(training_run):
    training_run.output.mkdir()
    training_run.train("data.train=missing.txt", status=2)
    assert not list(training_run.output.iterdir())
    (training_run.output / ".tandem.lock").touch()
    (training_run.output / "recipe.yaml").write_text("the user's")
    assert "would overwrite" in training_run.train(status=2).stderr
    assert (training_run.output / "recipe.yaml").read_text() == "the user's"


@pytest.mark.parametrize("has_user_file", [False, True])
def test_best_updates_in_a_copy_without_links(training_run, has_user_file):
    arguments = ["schedule={name: constant, warmup: 0}", "optimizer.lr=1e-3"]
    training_run.train(*arguments, "train.steps=2", f"output={training_run.directory / 'original'}")
    shutil.copytree(training_run.directory / "original", training_run.output)
    if has_user_file:
        (training_run.output / "best/model.gguf").touch()
    training_run.train(*arguments)
    assert (training_run.output / "best").resolve().name == "step-6"
    assert (training_run.output / "best.old-1/model.gguf").exists() == has_user_file


@pytest.mark.parametrize("delay", [0, 0.7])
def test_only_a_later_second_interrupt_aborts(training_run, delay):
    def is_interrupt_pending():
        status = Path(f"/proc/{process.pid}/status").read_text()
        return "ShdPnd:" in status and int(status.split("ShdPnd:")[1].split()[0], 16) & 2

    with start_training(training_run, *UNBOUNDED_STEPS) as process:
        wait_for_steps(process, 2)
        # The full stderr pipe blocks the run, so both signals arrive before it can exit.
        line_count = -1
        while line_count != (line_count := len(training_run.read_metrics())):
            time.sleep(0.3)
        process.send_signal(signal.SIGINT)
        wait_until(lambda: not is_interrupt_pending())
        time.sleep(0.05 + delay)
        process.send_signal(signal.SIGINT)
        process.communicate()
    assert process.returncode == (-signal.SIGINT if delay else 128 + signal.SIGINT)
    assert delay or training_run.list_checkpoint_steps() == [
        training_run.read_metrics()[-1]["step"]
    ]


def test_resuming_compares_the_source_model_and_not_its_path(training_run):
    save_llama(training_run.directory / "base")
    fine_tune(training_run, "base", cwd=training_run.directory)
    fine_tune(training_run, "$RECIPE_DIR/base", "train.steps=7", cwd="/")
    other = save_llama(training_run.directory / "other/base", seed=1)
    assert "model.from was" in fine_tune(training_run, other, "train.steps=8", status=2).stderr


def test_an_export_that_was_killed_can_be_repeated(training_run):
    base, exported = (
        save_llama(training_run.directory / "base"),
        training_run.directory / "exported",
    )
    exported.mkdir()
    env = {"LD_PRELOAD": BIN / "libfaults.so", "FAULT_LOG": training_run.directory / "calls"}
    env |= {"FAULT_DIRECTORY": exported, "FAULT_AT": "2", "FAULT_KILLS": "1"}
    run_program("export", base, exported, env=env, status=-signal.SIGKILL)
    run_program("export", base, exported)
    load_exported_model(exported)
    assert not list(exported.glob(".*"))


def test_a_lora_export_allocates_one_merged_matrix_at_a_time(training_run):
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 6}
    base = save_llama(training_run.directory / "base", torch.bfloat16, **sizes)
    arguments = [
        training_run.recipe,
        f"model.from={base}",
        "lora.rank=2",
        "model.export_precision=fp32",
    ]
    arguments += ["train={steps: 1, batch: 1, precision: bf16, device: cpu}", "data.holdout=0"]
    tiny = save_llama(training_run.directory / "tiny")
    overhead = measure_peak_memory("train", *arguments, f"model.from={tiny}", f"output={tiny}-run")
    bf16_bytes = (base / "model.safetensors").stat().st_size
    # The weights and the mapped source file. A float32 copy would add twice the weights' size.
    assert measure_peak_memory("train", *arguments) - overhead < 2.5 * bf16_bytes


@pytest.mark.skipif("ARROW" in DISABLED_COMPONENTS, reason="built without Arrow")
def test_a_bucket_prefix_is_rejected_while_its_run_is_alive(training_run, s3):
    bucket = s3()
    output = f"output={bucket.address}"
    other_host = bucket.env | {"TANDEM_CACHE": training_run.directory / "other-cache"}
    command = [BIN / "tandem", "train", training_run.recipe, *UNBOUNDED_STEPS, output]
    env = os.environ | bucket.env
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as first:
        try:
            wait_for_steps(first, 1)
            completed = training_run.train(output, "--restart", env=other_host, status=2)
            assert "another run is using" in completed.stderr
            first.terminate()
            first.communicate()
            assert first.returncode == 128 + signal.SIGTERM
        finally:
            first.kill()
    assert json.loads(bucket.read(".tandem.lock"))["released"]
    training_run.train(output, "--restart", "train.steps=1", env=other_host)


@pytest.mark.serial
@pytest.mark.skipif("MPI" in DISABLED_COMPONENTS, reason="built without MPI")
def test_a_job_ends_when_only_a_main_thread_hangs(training_run):
    ptrace_seize, ptrace_interrupt = 0x4206, 0x4207
    settings = ["parallel={processes: 2, progress_timeout: 1.5}", "train.device=cpu"]
    with start_training(training_run, *UNBOUNDED_STEPS, *settings) as launcher:
        wait_for_steps(launcher, 2)
        rank = list_descendants(launcher.pid)[-1]
        # Unlike SIGSTOP, ptrace stops one thread, so the rank's heartbeats continue. The tracer is
        # a separate process, whose exit releases the rank.
        if (tracer := os.fork()) == 0:
            for request in (ptrace_seize, ptrace_interrupt):
                ctypes.CDLL(None).ptrace(request, rank, 0, 0)
            time.sleep(30)
            os._exit(0)
        try:
            error = next(line for line in launcher.stderr if not line.startswith("step "))
        finally:
            os.kill(tracer, signal.SIGKILL)
            os.waitpid(tracer, 0)
        assert "no rank has made progress for 1.5 s" in error
        assert launcher.wait() == 1
