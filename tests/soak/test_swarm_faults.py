"""Sixteen peers in network namespaces, through kills, freezes, joins and a partition."""

import signal
import subprocess
import sys

import pytest
import swarms
from swarms import Swarm, assert_peers_converge, create_lan, needs_swarm

pytestmark = [pytest.mark.soak, needs_swarm]

PORT, STEPS = 7000, 160
DELAYED_HOSTS = (4, 5)


def test_training_continues_and_all_peers_converge_on_one_digest(training_run):
    settings = [f"train={{steps: {STEPS}, batch: 32, precision: fp32}}", "swarm.wait_for=16"]
    with (
        create_lan(18) as network,
        Swarm(training_run, *settings, listen=f"10.78.0.1:{PORT}") as swarm,
    ):

        def join(host, *extra_arguments):
            """Every third host is outbound-only, and two are behind a forwarder with a delay."""
            address = f"10.78.0.{host}:{PORT}"
            if host in DELAYED_HOSTS:
                forward = [swarms.__file__, f"10.78.0.{host}", str(PORT), "1000", "0.04"]
                swarm.processes.append(
                    subprocess.Popen([*network.get_command_prefix(host), sys.executable, *forward])
                )
                extra_arguments += ("swarm.listen=127.0.0.1:1000", f"swarm.announce={address}")
            elif host % 3 != 0:
                extra_arguments += (f"swarm.listen=0.0.0.0:{PORT}", f"swarm.announce={address}")
            return swarm.join(f"p{host}", *extra_arguments, prefix=network.get_command_prefix(host))

        def measure_recovery(fault, observer):
            """Prints the time for two more steps; the first may have been in progress."""
            seconds = observer.wait_for_step(observer.step + 2)
            print(f"{fault} at step {observer.step}: two steps in {seconds:.1f} s")

        def suspend_peers(hosts, fault):
            for host in hosts:
                peers[host].send_signal(signal.SIGSTOP)
            measure_recovery(fault, peers[3])
            for host in hosts:
                peers[host].send_signal(signal.SIGCONT)
            for host in hosts:
                peers[host].wait_for_step(peers[3].step + 1)

        peers = {1: swarm.host(prefix=network.get_command_prefix(1))} | {
            host: join(host) for host in range(2, 17)
        }
        for peer in peers.values():
            peer.wait_for_step(1)
        peers[2].wait_for_step(peers[2].step + 3)
        measure_recovery("no fault", peers[2])

        # The first peer is the leader, and the only peer that the invitations name.
        suspend_peers([1], "leader frozen")
        for host, fault in [(1, "leader killed"), (7, "listener killed"), (9, "client killed")]:
            peers.pop(host).kill()
            measure_recovery(fault, peers[2])
        peers[17] = join(17, f"swarm.peers=10.78.0.8:{PORT}")
        peers[18] = join(18, f"swarm.peers=10.78.0.10:{PORT}")
        for host in (17, 18):
            peers[host].wait_for_step(1)

        suspend_peers([2, 8, 10, 12], "three listeners and a client frozen")

        partitioned_hosts = (2, 3, 5, 13, 15)
        network.move_to_bridge(partitioned_hosts, "partition")
        measure_recovery("partition", peers[6])
        peers[2].wait_for_step(peers[2].step + 5)
        assert max(peer.step for peer in peers.values()) < STEPS
        network.move_to_bridge(partitioned_hosts, "main")

        assert_peers_converge(list(peers.values()))
    stats = peers[2].contribution_stats
    assert stats["work"] == sum(entry["rows"] for entry in stats["names"].values()) == 32 * STEPS
    assert {"p17", "p18"} <= stats["names"].keys()
