"""Measures the utilization of two one-core DiLoCo peers of GPT-2 124M, on a 100 Mbit/s link.

Utilization is the fraction of the time from a peer's first sample to its last that it spends on
samples and on its inner optimizer. Run it as `./run diloco`, as root, on an otherwise idle machine.
"""

import argparse
import os
import random
import re
import subprocess
import tempfile
from pathlib import Path

RECIPE = """
model: {{set: {{model_type: gpt2, vocab_size: 50257}}, dropout: 0}}
tokenizer: bytes
data: {{train: corpus.txt, length: 128, holdout: 0}}
train: {{steps: {steps}, batch: 2, threads: 1}}
swarm: {{mode: diloco, inner_steps: 100, fragments: 4, overlap: true, codec: {codec}, wait_for: 2}}
"""


def run_command(line: str) -> None:
    subprocess.run(line.split(), check=True)


def connect_hosts(hosts: list[str], rate: str) -> None:
    for host in hosts:
        run_command(f"ip netns add {host}")
    run_command(f"ip -n {hosts[0]} link add eth0 type veth peer name eth0 netns {hosts[1]}")
    for number, host in enumerate(hosts, 1):
        run_command(f"ip -n {host} address add 10.79.0.{number}/24 dev eth0")
        run_command(f"ip -n {host} link set eth0 up")
        run_command(f"tc -n {host} qdisc add dev eth0 root tbf rate {rate} burst 64k latency 50ms")


def train(program: str, hosts: list[str]) -> None:
    run_command(f"{program} swarm init swarm --recipe recipe.yaml --listen 10.79.0.1:7000")
    run_command(f"{program} swarm invite swarm guest --output guest.invite")
    commands = [["host", "swarm"], ["join", "guest.invite", "swarm.listen=10.79.0.2:7000"]]
    peers = [
        subprocess.Popen(
            ["ip", "netns", "exec", host, program, "swarm", *command, "train.threads=1"],
            stderr=subprocess.PIPE,
            text=True,
        )
        for host, command in zip(hosts, commands, strict=True)
    ]
    for command, peer in zip(commands, peers, strict=True):
        log = peer.communicate()[1]
        match = re.search("having sent .*", log)
        print(f"{command[0]}: {match[0] if match else log}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tandem", required=True, help="the path of tandem")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--codec", default="float16")
    parser.add_argument("--rate", default="100mbit")
    args = parser.parse_args()
    hosts = [f"tandem{os.getpid()}{letter}" for letter in "ab"]
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        os.environ["TANDEM_CACHE"] = directory
        Path("corpus.txt").write_text("".join(random.choices("abcdefgh ", k=300 * args.steps)))
        Path("recipe.yaml").write_text(RECIPE.format(steps=args.steps, codec=args.codec))
        try:
            connect_hosts(hosts, args.rate)
            train(args.tandem, hosts)
        finally:
            for host in hosts:
                subprocess.run(["ip", "netns", "delete", host], check=False)


if __name__ == "__main__":
    main()
