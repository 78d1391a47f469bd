"""Times a swarm's averaging and hivemind's, with the same codec, among peers on loopback.

A round lasts from when a peer has its input until it has the average. Run it as `./run averaging`,
on an otherwise idle machine.
"""

import argparse
import json
import socket
import statistics
import subprocess
import time
from collections import defaultdict

import hivemind
import torch
from hivemind.compression import Float16Compression, NoCompression, Uniform8BitQuantization

CODECS = {"none": NoCompression, "float16": Float16Compression, "uniform8": Uniform8BitQuantization}


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def time_tandem(probe: str, value_count: int, codec: str, rounds: int, peers: int) -> list[float]:
    command = [probe, value_count, codec, rounds, *(find_free_port() for _ in range(peers))]
    seconds = defaultdict(list)
    for line in subprocess.check_output(list(map(str, command)), text=True).splitlines():
        result = json.loads(line)
        if result["terms"] != peers or result["error"] > 0.02:
            raise RuntimeError(f"the result is not the average of all peers: {result}")
        seconds[result["round"]].append(result["seconds"])
    return [max(peer_seconds) for peer_seconds in seconds.values()]


def time_hivemind(value_count: int, codec: str, rounds: int, peers: int) -> list[float]:
    """Matchmaking finishes before the timer starts."""
    local = {"host_maddrs": ["/ip4/127.0.0.1/tcp/0"], "start": True}
    dhts = [hivemind.DHT(**local)]
    first = dhts[0].get_visible_maddrs()
    dhts += [hivemind.DHT(initial_peers=first, **local) for _ in range(peers - 1)]
    averagers = [
        hivemind.DecentralizedAverager(
            [torch.rand(value_count) - 0.5],
            dht,
            prefix="bench",
            compression=CODECS[codec](),
            target_group_size=peers,
            min_group_size=peers,
            allow_state_sharing=False,
            start=True,
        )
        for dht in dhts
    ]
    seconds = []
    try:
        for _ in range(rounds):
            steps = [averager.step(wait=False, require_trigger=True) for averager in averagers]
            time.sleep(8)
            start = time.perf_counter()
            for step in steps:
                step.allow_allreduce()
            for step in steps:
                step.result()
            seconds.append(time.perf_counter() - start)
            # hivemind reports success even if peers dropped out, and leaves their parts unchanged.
            with (
                averagers[0].get_tensors() as first_tensors,
                averagers[-1].get_tensors() as last_tensors,
            ):
                if (first_tensors[0] - last_tensors[0]).abs().max() > 0.05:
                    raise RuntimeError("hivemind's peers have different averages")
    finally:
        for process in averagers + dhts:
            process.shutdown()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--probe", required=True, help="the path of probe_averaging")
    parser.add_argument("--values", type=int, default=124_000_000)
    parser.add_argument("--peers", type=int, default=4)
    parser.add_argument(
        "--rounds", type=int, default=2, help="timed rounds, after one warm-up round"
    )
    parser.add_argument("--codecs", nargs="+", choices=CODECS, default=["float16"])
    args = parser.parse_args()
    # hivemind forks, which OpenMP's threads do not survive.
    torch.set_num_threads(1)
    print(f"{args.values:,} values among {args.peers} peers")
    for codec in args.codecs:
        shape = (args.values, codec, args.rounds + 1, args.peers)
        tandem_seconds = statistics.median(time_tandem(args.probe, *shape)[1:])
        baseline_seconds = statistics.median(time_hivemind(*shape)[1:])
        times = f"tandem {tandem_seconds:.2f} s, hivemind {baseline_seconds:.2f} s"
        print(f"  {codec:10} {times}: {baseline_seconds / tandem_seconds:.2f}x")


if __name__ == "__main__":
    main()
