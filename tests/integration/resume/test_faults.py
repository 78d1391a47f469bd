"""After any I/O failure during a save, a run resumes from its last complete checkpoint."""

import random
import shutil
import signal
import subprocess
import time

import pytest
from program import BIN, find_system_program, run_program

SETTINGS = ["schedule={name: constant, warmup: 0}", "train.threads=1"]
SETTINGS.append("checkpoint={every: 1, keep_last: 1, keep_best: false}")


@pytest.fixture
def initial_run(training_run):
    """Returns a run at step 1. Also trains the run `uninterrupted` to step 3."""
    for name, steps in (("start", 1), ("uninterrupted", 3)):
        training_run.train(
            *SETTINGS, f"train.steps={steps}", f"output={training_run.directory / name}"
        )
    return training_run.directory / "start"


def assert_resumes(training_run):
    log = training_run.train(*SETTINGS, "train.steps=3").stderr
    assert "resuming from step" in log or "ended at step 3" in log
    assert "corrupt" not in log
    training_run.assert_same_run(training_run.directory / "uninterrupted")


def train_with_fault(training_run, initial_run, fault_index, subdirectory="", kills=False):
    """Fails I/O call `fault_index`. Returns the process, and each call as (name, path)."""
    shutil.rmtree(training_run.output, ignore_errors=True)
    shutil.copytree(initial_run, training_run.output)
    log = training_run.directory / "calls"
    log.write_text("")
    env = {"LD_PRELOAD": BIN / "libfaults.so", "FAULT_LOG": log, "FAULT_AT": str(fault_index)}
    env |= {"FAULT_DIRECTORY": training_run.output / subdirectory} | (
        {"FAULT_KILLS": "1"} if kills else {}
    )
    completed = training_run.train(*SETTINGS, "train.steps=3", env=env, status=None)
    return completed, [tuple(line.split(" ", 1)) for line in log.read_text().splitlines()]


def test_each_write_sync_and_rename_of_a_checkpoint_fails_in_turn(training_run, initial_run):
    """Covers the checkpoint that is written in the background. The final one uses the same code."""
    _, calls = train_with_fault(training_run, initial_run, 0, "checkpoints")
    calls = calls[: len(calls) // 2]
    staging_directory = str(training_run.output / "checkpoints/.partial")
    # Every file is synced before the commit, and no checkpoint is removed before the commit.
    commit_index = calls.index(("rename", staging_directory))
    for index, (call, path) in enumerate(calls):
        assert call != "write" or ("sync", path) in calls[index:commit_index]
    assert calls[commit_index - 1 :] == [
        ("sync", staging_directory),
        ("rename", staging_directory),
        ("sync", str(training_run.output / "checkpoints")),
        ("rename", str(training_run.output / "checkpoints/step-1")),
    ]

    for fault_index in range(1, len(calls) + 1):
        completed, _ = train_with_fault(training_run, initial_run, fault_index, "checkpoints")
        assert completed.returncode == 1 and "Input/output error" in completed.stderr, (
            completed.stderr
        )
        assert_resumes(training_run)
    print(f"{len(calls)} calls")


@pytest.mark.soak
@pytest.mark.parametrize("kills", [False, True])
def test_each_io_call_in_the_output_directory_fails_or_kills(training_run, initial_run, kills):
    _, calls = train_with_fault(training_run, initial_run, 0)
    for fault_index in range(1, len(calls) + 1):
        completed, logged_calls = train_with_fault(
            training_run, initial_run, fault_index, kills=kills
        )
        # A logger's failure does not stop the run.
        failure_status = 0 if "tensorboard" in logged_calls[fault_index - 1][1] else 1
        assert completed.returncode == (-signal.SIGKILL if kills else failure_status), (
            completed.stderr
        )
        assert_resumes(training_run)
    print(f"{len(calls)} calls")


@pytest.mark.parametrize("free_fraction", [0, 0.3, 0.8])
def test_a_full_disk(training_run, initial_run, free_fraction):
    """`free_fraction` is the free disk space, as a fraction of a checkpoint's size."""
    unshare_flags = ["--map-root-user", "--mount", "sh", "-c"]
    unshare = find_system_program("unshare")
    if (
        run_program(
            *unshare_flags, "mount -t tmpfs disk /mnt", program=unshare, status=None
        ).returncode
        != 0
    ):
        pytest.skip("no file system can be mounted here")
    free_bytes = int(
        free_fraction * sum(file.stat().st_size for file in initial_run.glob("checkpoints/*/*"))
    )
    script = f"""mkdir disk && mount -t tmpfs -o size=8M disk disk && cp -r start disk/run
        head -c {free_bytes} /dev/zero >disk/reserved; cat /dev/zero >disk/filler; rm disk/reserved
        "$@"; status=$?; cp -r disk/run run; exit $status"""
    command = [
        BIN / "tandem",
        "train",
        training_run.recipe,
        *SETTINGS,
        "train.steps=3",
        "output=disk/run",
    ]
    completed = run_program(
        *unshare_flags,
        script,
        "sh",
        *command,
        program=unshare,
        cwd=training_run.directory,
        status=1,
    )
    assert "No space left" in completed.stderr.splitlines()[-1]
    assert_resumes(training_run)


@pytest.mark.soak
def test_two_hundred_kills(training_run):
    """Each kill is at a random time during start-up or during steps that each checkpoint."""
    command = [BIN / "tandem", "train", training_run.recipe, *SETTINGS, "train.steps=100000"]
    start_time = time.monotonic()
    training_run.train(*SETTINGS, "train.steps=1")
    run_seconds, rng, steps = time.monotonic() - start_time, random.Random(0), [1]
    for _ in range(200):
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            time.sleep(run_seconds * rng.uniform(0.6, 1.6))
            process.kill()
            log = process.stderr.read()
        assert process.returncode == -signal.SIGKILL and "corrupt" not in log, log
        steps.append(training_run.list_checkpoint_steps()[-1])
    assert steps == sorted(steps) and len(set(steps)) > 50
    for output in (training_run.output, training_run.directory / "uninterrupted"):
        training_run.train(
            *SETTINGS, f"train.steps={steps[-1] + 5}", f"output={output}", "--allow-changes"
        )
    training_run.assert_same_run(training_run.directory / "uninterrupted")
    print(f"{len(set(steps)) - 1} of the 200 kills were after a new checkpoint; {steps[-1]} steps")
