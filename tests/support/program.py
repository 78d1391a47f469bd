"""Runs the built programs."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from fork_server import run_forked

ROOT = Path(__file__).resolve().parents[2]
BIN = Path(os.environ.get("TANDEM_BIN", ROOT / ".build/cpu/bin"))
# The environments that ./run creates.
ENVIRONMENT = ROOT / ".build" / ("cuda-env" if BIN.parent.name == "cuda" else "cpu-env")
SOAK = ROOT / ".build/soak"
CMAKE_CACHE = (BIN.parent / "CMakeCache.txt").read_text()
DISABLED_COMPONENTS = re.findall(r"TANDEM_(\w+):BOOL=OFF", CMAKE_CACHE)
# Those that link LibTorch. A packed build has no fork server.
HAS_FORK_SERVER = (BIN / "libfork_server.so").exists()
FORKED_PROGRAMS = ("tandem", "probe_gradients", "probe_optimizer") if HAS_FORK_SERVER else ()


def measure_peak_memory(*args, env=None):
    """Returns the peak resident set size of `tandem ARGS...`, in bytes."""
    # The parent is a small process, because a child's peak starts at its parent's.
    script = (
        "import resource as r, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
        "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
    )
    completed = run_program("-c", script, BIN / "tandem", *args, program=sys.executable, env=env)
    return 1024 * int(completed.stdout.split()[-1])


def run_program(
    *args,
    status=0,
    env=None,
    program="tandem",
    stdout=subprocess.PIPE,
    timeout=300,
    fork=True,
    **kwargs,
):
    """Runs a short command to completion, and returns its `subprocess.CompletedProcess`.

    `program` is a name in BIN or an absolute path. `env` is added to the environment. Asserts that
    the exit status equals `status`, unless that is None. Without `fork`, the command is a child
    of this process, so that its CPU time can be measured.
    """
    command, env = [BIN / program, *map(str, args)], {**os.environ, **(env or {})}
    completed = None
    if (
        fork
        and program in FORKED_PROGRAMS
        and stdout == subprocess.PIPE
        and kwargs.keys() <= {"cwd"}
    ):
        completed = run_forked(command, env, timeout, **kwargs)
    completed = completed or subprocess.run(
        command,
        stdout=stdout,
        stderr=subprocess.PIPE,
        encoding="utf-8",
        env=env,
        timeout=timeout,
        **kwargs,
    )
    if completed.returncode != status and any(
        f"TANDEM_{name}=ON" in completed.stderr for name in DISABLED_COMPONENTS
    ):
        pytest.skip(completed.stderr.splitlines()[-1])
    assert status in (None, completed.returncode), completed.stderr
    return completed


def find_system_program(name):
    """Returns the path of a program on PATH, or raises FileNotFoundError."""
    if not (path := shutil.which(name)):
        raise FileNotFoundError(f"{name} is not on PATH")
    return path


def run_ip(*args, **kwargs):
    return run_program(*args, program=find_system_program("ip"), **kwargs)
