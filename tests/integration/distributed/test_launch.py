"""All ranks of a job start, stop, fail and restart together."""

import os
import re
import shutil
import signal
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from processes import list_descendants, wait_until
from program import BIN, CMAKE_CACHE, DISABLED_COMPONENTS, run_ip, run_program

pytestmark = [
    pytest.mark.serial,
    pytest.mark.skipif("MPI" in DISABLED_COMPONENTS, reason="built without MPI"),
]

# With a constant learning rate, a run is a prefix of any longer run.
CONSTANT_LR = ["train.precision=fp32", "schedule={name: constant, warmup: 1}", "optimizer.lr=2e-4"]
TWO_RANKS = [*CONSTANT_LR, "parallel.processes=2"]
UNBOUNDED_STEPS = "train.steps=1000000"


def run_mpirun(*arguments, **env):
    program = re.search("MPIEXEC_EXECUTABLE:FILEPATH=(.*)", CMAKE_CACHE)[1]
    flags = ["--allow-run-as-root", "--oversubscribe"]
    return run_program(*flags, *arguments, program=program, env=env, status=None)


def is_alive(pid):
    with suppress(OSError):
        return "State:\tZ" not in Path(f"/proc/{pid}/status").read_text()
    return False


def read_environment(pid):
    return os.fsdecode(Path(f"/proc/{pid}/environ").read_bytes()).split("\0")


class Launcher(subprocess.Popen):
    """A `tandem train` process that launches ranks."""

    def __init__(self, training_run, *arguments, prefix=(), **options):
        self.path = training_run.directory / "log"
        command = [*prefix, BIN / "tandem", "train", training_run.recipe, *arguments]
        with self.path.open("w") as log:
            super().__init__(command, stderr=log, start_new_session=True, **options)

    def __exit__(self, *_):
        for pid in list_descendants(self.pid) if self.poll() is None else []:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.kill()
        self.wait()

    @property
    def log(self):
        return self.path.read_text()

    def wait_for_steps(self, count):
        def count_steps():
            return len(re.findall("^step ", self.log, re.MULTILINE))

        target_count = count_steps() + count
        wait_until(lambda: count_steps() >= target_count or self.poll() is not None)
        assert self.poll() is None, self.log

    def find_rank_pid(self, number):
        return next(
            p for p in list_descendants(self.pid) if f"PMIX_RANK={number}" in read_environment(p)
        )

    def wait_for_exit(self, status):
        """Waits for the launcher and all of its descendants to exit."""
        assert self.wait(120) == status, self.log
        wait_until(lambda: not any(map(is_alive, self.descendant_pids)))
        return self.log

    def signal_process(self, pid, number):
        self.descendant_pids = list_descendants(self.pid)
        os.kill(pid, number)


def list_errors(log):
    return [line for line in log.splitlines() if line.startswith("error: ")]


def read_losses(training_run, output=None):
    return [line["loss"] for line in training_run.read_metrics(output)]


def assert_resumes_like_uninterrupted(training_run):
    """Finishes the run in one process, and compares all losses with an uninterrupted run's."""
    steps = f"train.steps={training_run.list_checkpoint_steps()[-1] + 3}"
    training_run.train(*CONSTANT_LR, steps, "--allow-changes")
    training_run.train(*CONSTANT_LR, steps, f"output={training_run.directory / 'uninterrupted'}")
    assert read_losses(training_run) == pytest.approx(
        read_losses(training_run, training_run.directory / "uninterrupted"), abs=1e-4
    )


@pytest.mark.parametrize("btl", ["sm", "tcp"])
def test_messages_of_any_size_transfer_in_the_background(btl):
    sizes = [0, 1, 70_000, 2**24 + 1]
    settings = {"OMPI_MCA_btl": f"self,{btl}", "OMPI_MCA_btl_tcp_if_include": "lo"}
    completed = run_mpirun("-n", 3, BIN / "probe_transport", *sizes, **settings)
    assert completed.returncode == 0, completed.stderr
    assert sorted(completed.stdout.splitlines()) == [f"rank {n} of 3, 3 here" for n in range(3)]


def test_arguments_are_forwarded_and_only_rank_0_logs(training_run):
    directory = training_run.directory / 'it\'s a: "directory"'
    directory.mkdir()
    shutil.copy(training_run.recipe, directory / ":")
    training_run.recipe = ":"
    arguments = [*CONSTANT_LR, "sample.tokens=4", "sample.prompt='a : \"b\" $c'"]
    single_process = training_run.train(*arguments, "output=single", cwd=directory)
    completed = training_run.train(
        *arguments, "output=my run", "parallel.processes=3", cwd=directory
    )
    assert completed.stdout == single_process.stdout and completed.stdout.startswith('a : "b" $c')
    assert len(re.findall("^step ", completed.stderr, re.MULTILINE)) == 6
    expected = read_losses(training_run, directory / "single")
    assert read_losses(training_run, directory / "my run") == pytest.approx(expected, abs=1e-4)


def test_a_user_error_is_reported_once_and_not_retried(training_run):
    training_run.corpus.unlink()
    single_process = training_run.train(status=2).stderr
    log = training_run.train("parallel={processes: 2, restarts: 1}", status=2).stderr
    assert re.sub(r"rank \d on \S+: ", "", log) == single_process


def test_under_a_users_mpirun(training_run):
    train = [BIN / "tandem", "train", training_run.recipe]
    completed = run_mpirun("-n", 2, *train, "parallel.processes=3")
    assert completed.returncode == 2
    assert len(list_errors(completed.stderr)) == 1 and "launcher started 2" in completed.stderr

    completed = run_mpirun("-n", 1, *train, ":", "-n", 1, *train, "train.steps=many")
    assert completed.returncode == 2
    [message] = list_errors(completed.stderr)
    assert re.match(r"error: rank 1 on \S+: .*many", message)

    completed = run_mpirun("-n", 2, *train)
    assert completed.returncode == 0, completed.stderr
    assert completed.stderr.count("the model is in") == 1


def test_srun_without_pmix_is_rejected(training_run):
    assert "--mpi=pmix" in training_run.train(status=2, env={"SLURM_STEP_NUM_TASKS": "2"}).stderr


def test_a_dry_run_starts_nothing(training_run):
    assert training_run.train("--dry-run", "parallel.processes=4").stdout
    assert not training_run.output.exists()


def test_signals_make_all_ranks_save_one_step(training_run):
    def signal_all_processes(launcher):
        for pid in [launcher.pid, *list_descendants(launcher.pid)]:
            launcher.signal_process(pid, signal.SIGTERM)

    def signal_one_rank(launcher):
        launcher.signal_process(launcher.find_rank_pid(1), signal.SIGUSR1)

    def signal_process_group(launcher):
        launcher.signal_process(-launcher.pid, signal.SIGINT)

    for number, send in [
        (signal.SIGUSR1, signal_one_rank),
        (signal.SIGINT, signal_process_group),  # Ctrl-C
        (signal.SIGTERM, signal_all_processes),  # as a service manager does
    ]:
        with Launcher(training_run, *TWO_RANKS, UNBOUNDED_STEPS, "parallel.restarts=1") as launcher:
            launcher.wait_for_steps(3)
            send(launcher)
            assert not list_errors(launcher.wait_for_exit(128 + number))
        assert training_run.list_checkpoint_steps()[-1] == training_run.read_metrics()[-1]["step"]
    steps = f"train.steps={training_run.list_checkpoint_steps()[-1] + 3}"
    training_run.train(*TWO_RANKS, steps, "--allow-changes")
    training_run.train(*TWO_RANKS, steps, f"output={training_run.directory / 'uninterrupted'}")
    training_run.assert_same_run(training_run.directory / "uninterrupted")


def suspend_during_save(training_run, rank):
    def is_saving():
        return (training_run.output / "checkpoints/.partial").exists()

    def try_suspend():
        if not is_saving():
            return False
        os.kill(rank, signal.SIGSTOP)
        time.sleep(0.1)
        return is_saving() or os.kill(rank, signal.SIGCONT)

    wait_until(try_suspend)


def test_killed_ranks_lose_only_the_steps_since_the_last_checkpoint(training_run):
    arguments = [
        *TWO_RANKS,
        UNBOUNDED_STEPS,
        "checkpoint.every=4",
        "parallel.restarts=1",
        "--restart",
    ]
    with Launcher(training_run, *arguments) as launcher:
        launcher.wait_for_steps(10)
        suspend_during_save(training_run, launcher.find_rank_pid(1))
        saved = training_run.list_checkpoint_steps()[-1]
        launcher.signal_process(launcher.find_rank_pid(1), signal.SIGKILL)
        wait_until(lambda: "restart 1 of 1" in launcher.log or launcher.poll() is not None)
        launcher.wait_for_steps(10)
        launcher.signal_process(launcher.find_rank_pid(0), signal.SIGKILL)
        log = launcher.wait_for_exit(1)
    assert re.search(r"^rank 1 on \S+ died of signal 9", log, re.MULTILINE)
    assert f"resuming from step {saved}\n" in log
    [message] = list_errors(log)
    assert re.match(r"error: rank 0 on \S+ died of signal 9", message)
    assert not list(training_run.output.glob("previous-*"))
    # One save may be in progress.
    assert training_run.read_metrics()[-1]["step"] - training_run.list_checkpoint_steps()[-1] <= 8
    assert_resumes_like_uninterrupted(training_run)


def test_a_hung_rank_is_reported(training_run):
    with Launcher(
        training_run, *TWO_RANKS, UNBOUNDED_STEPS, "parallel={timeout: 1.5, restarts: 1}"
    ) as launcher:
        launcher.wait_for_steps(2)
        launcher.signal_process(launcher.find_rank_pid(1), signal.SIGSTOP)
        wait_until(lambda: "restart 1 of 1" in launcher.log or launcher.poll() is not None)
        launcher.wait_for_steps(2)
        launcher.signal_process(launcher.find_rank_pid(0), signal.SIGSTOP)
        log = launcher.wait_for_exit(1)
    assert re.findall(r"rank (\d) on \S+ has not responded for 1.5 s", log) == ["1", "0"]


def test_a_diverged_run_is_not_restarted(training_run):
    arguments = ["optimizer.lr=1e30", "train={steps: 50, max_skipped: 2}", "parallel.restarts=1"]
    log = training_run.train(*TWO_RANKS, *arguments, status=1).stderr
    assert len(list_errors(log)) == 1 and "not finite" in log and "restart 1" not in log


def test_ranks_have_disjoint_cores_and_exit_with_the_launcher(training_run):
    with Launcher(
        training_run, *TWO_RANKS, UNBOUNDED_STEPS, env=os.environ | {"OMP_NUM_THREADS": "1"}
    ) as launcher:
        launcher.wait_for_steps(1)
        first, second = (os.sched_getaffinity(launcher.find_rank_pid(number)) for number in (0, 1))
        assert first.isdisjoint(second) or first == second == os.sched_getaffinity(0)
        launcher.signal_process(launcher.pid, signal.SIGKILL)
        launcher.wait_for_exit(-signal.SIGKILL)


def list_namespace_pids(namespace):
    return list(map(int, run_ip("netns", "pids", namespace).stdout.split()))


@contextmanager
def create_two_hosts(directory):
    """Two network namespaces that reach only each other, and a fake ssh that enters the second."""
    names = [f"tandem{os.getpid()}{letter}" for letter in "ab"]

    try:
        try:
            for name in names:
                run_ip("netns", "add", name)
            run_ip(
                *f"-n {names[0]} link add eth0 type veth peer name eth0 netns {names[1]}".split()
            )
        except (OSError, AssertionError) as error:
            pytest.skip(f"network namespaces cannot be made here: {error}")
        for number, name in enumerate(names, 1):
            run_ip(*f"-n {name} address add 10.77.0.{number}/24 dev eth0".split())
            run_ip(*f"-n {name} link set eth0 up".split())
            run_ip(*f"-n {name} link set lo up".split())
        ssh = directory / "enter"
        # As with ssh, the command gets a shell, another working directory and an empty environment.
        ssh.write_text(
            f'#!/bin/sh\nshift\ncd /\nexec env -i PATH="$PATH" HOME="{directory}" '
            f'ip netns exec {names[1]} unshare --uts sh -c "hostname second; $*"\n'
        )
        ssh.chmod(0o755)
        yield names, ssh
    finally:
        for name in names:
            with suppress(OSError, AssertionError):
                for pid in list_namespace_pids(name):
                    with suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)
                run_ip("netns", "delete", name)


def test_two_hosts_train_until_one_is_unreachable(training_run):
    with create_two_hosts(training_run.directory) as (names, ssh):
        arguments = ["parallel={hosts: [10.77.0.1, 10.77.0.2], timeout: 2}", "checkpoint.every=10"]
        env = os.environ | {
            "PRTE_MCA_plm_ssh_agent": str(ssh),
            "OMPI_MCA_pml": "ob1",
            "OMPI_MCA_btl": "self,tcp",
            "HF_TOKEN": "se cret;=1",
        }
        prefix = ["ip", "netns", "exec", names[0]]
        with Launcher(
            training_run,
            *CONSTANT_LR,
            UNBOUNDED_STEPS,
            *arguments,
            prefix=prefix,
            env=env,
            cwd=training_run.directory,
        ) as launcher:
            launcher.wait_for_steps(25)
            all_pids = list_namespace_pids(names[0]) + list_namespace_pids(names[1])
            [remote_pid] = [
                p for p in list_namespace_pids(names[1]) if "PMIX_RANK=1" in read_environment(p)
            ]
            assert "HF_TOKEN=se cret;=1" in read_environment(remote_pid)
            assert Path(f"/proc/{remote_pid}/cwd").resolve() == training_run.directory.resolve()
            assert all(b"cret" not in Path(f"/proc/{p}/cmdline").read_bytes() for p in all_pids)
            launcher.descendant_pids = [*list_namespace_pids(names[0]), remote_pid]
            run_ip(*f"-n {names[1]} link set eth0 down".split())
            [message] = list_errors(launcher.wait_for_exit(1))
    assert "rank 1 on second has not responded" in message
    assert_resumes_like_uninterrupted(training_run)
