"""Every peer of a swarm ends with the result that the recipe describes."""

import os
import re

import pytest
import torch
from program import run_program
from runs import load_weights
from swarms import Swarm, assert_peers_converge, find_free_address, needs_swarm
from tiny_models import save_llama

pytestmark = [needs_swarm, pytest.mark.serial]


@pytest.mark.parametrize(("precision", "dtype"), [("auto", torch.float32), ("fp16", torch.half)])
def test_all_peers_export_one_dtype(training_run, precision, dtype):
    base = save_llama(training_run.directory / "base", torch.bfloat16)
    settings = [f"model={{from: {base}, export_precision: {precision}}}"]
    with Swarm(training_run, *settings, "swarm={wait_for: 2, timeout: 2}") as swarm:
        volunteer = swarm.join("ada")
        volunteer.wait_until(
            lambda: f"waiting for a peer to respond at {swarm.address}" in volunteer.log
        )
        peers = [swarm.host(), volunteer]
        assert_peers_converge(peers)
    assert {x.dtype for peer in peers for x in load_weights(peer.output / "model").values()} == {
        dtype
    }


@pytest.mark.parametrize("is_listening", [True, False])
def test_a_host_that_missed_the_last_round_gets_the_result(training_run, is_listening):
    with Swarm(training_run, "train.steps=150", "swarm={wait_for: 2, timeout: 3}") as swarm:
        host = swarm.host()
        volunteer = swarm.join("ada", f"swarm.listen={find_free_address() if is_listening else ''}")
        host.wait_for_step(3)
        host.stop()
        assert host.step < 150
        volunteer.wait_until(lambda: "for the host to fetch the result" in volunteer.log)
        assert_peers_converge([swarm.host(), volunteer])


def test_the_memory_plan_counts_a_peers_buffers(training_run):
    def parse_planned_bytes(log):
        return float(re.search(r"memory  about ([\d.]+) MiB", log)[1]) * 2**20

    single_process_log = training_run.train().stderr
    parameter_count = int(re.search(r"([\d,]+) parameters", single_process_log)[1].replace(",", ""))
    with Swarm(training_run) as swarm:
        extra_bytes = parse_planned_bytes(swarm.host().wait_for_exit())
    extra_bytes -= parse_planned_bytes(single_process_log)
    # The round's buffers, and a snapshot of the weights and both moments.
    assert extra_bytes / parameter_count == pytest.approx(8 + 4 + 8, abs=2)


def test_a_swarm_accepts_ten_thousand_data_files(training_run):
    (data := training_run.directory / "data").mkdir()
    for index in range(10_000):
        (data / f"{index}.txt").write_text(f"file {index}")
    with Swarm(training_run, f"data.train={data}") as swarm:
        assert swarm.invite("ada").stat().st_size > 0


def test_an_invitation_on_redirected_stdout_is_private(training_run):
    with Swarm(training_run) as swarm, (training_run.directory / "ada.invite").open("w") as file:
        os.chmod(file.name, 0o644)
        run_program("swarm", "invite", swarm.directory, "ada", stdout=file)
    assert os.stat(file.name).st_mode & 0o777 == 0o600
