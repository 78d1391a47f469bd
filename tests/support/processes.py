"""Starts `tandem train` in the background, and inspects running processes."""

import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from program import BIN


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def list_descendants(pid):
    pids = []
    with suppress(OSError):
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            for child in map(int, children.read_text().split()):
                pids += [child, *list_descendants(child)]
    return pids


@contextmanager
def start_training(training_run, *arguments):
    # A small pipe blocks the run when it is far ahead of what the test has read.
    command = [BIN / "tandem", "train", training_run.recipe, *arguments]
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, pipesize=4096)
    try:
        yield process
    finally:
        process.kill()
        if not process.stderr.closed:  # `communicate` closes it, and fails on a second call
            process.communicate()
        process.wait()


def wait_for_steps(process, count):
    """Returns when the process has logged `count` steps, or has exited."""
    step_lines = (line for line in process.stderr if line.startswith("step "))
    for _ in range(count):
        next(step_lines, None)
