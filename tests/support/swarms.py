"""Swarms of real processes, on loopback or in dedicated network namespaces."""

import asyncio
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import pytest
from program import BIN, DISABLED_COMPONENTS, run_ip, run_program
from runs import load_weights

needs_swarm = pytest.mark.skipif("SWARM" in DISABLED_COMPONENTS, reason="built without the swarm")


def find_free_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


class Process(subprocess.Popen):
    def __init__(self, swarm, name, *arguments, prefix=(), env=None):
        self.output = swarm.training_run.directory / name
        self.path = swarm.training_run.directory / f"{name}.log"
        default_env = {"OMP_NUM_THREADS": "1", "TANDEM_CACHE": f"{self.output}.cache"}
        command = [*prefix, BIN / "tandem", "swarm", *map(str, arguments)]
        with self.path.open("w") as log:
            super().__init__(
                command, stdout=log, stderr=log, env=os.environ | default_env | (env or {})
            )
        swarm.processes.append(self)

    @property
    def log(self):
        return self.path.read_text()

    @property
    def step(self):
        with suppress(OSError, IndexError):
            return json.loads((self.output / "metrics.jsonl").read_text().split("\n")[-2])["step"]
        return 0

    def wait_until(self, condition):
        """Returns the elapsed seconds."""
        start = time.monotonic()
        while not condition():
            assert self.poll() is None and time.monotonic() < start + 120, self.log
            time.sleep(0.02)
        return time.monotonic() - start

    def wait_for_step(self, step):
        return self.wait_until(lambda: self.step >= step)

    def wait_for_exit(self, status=0):
        with suppress(subprocess.TimeoutExpired):
            self.wait(180)
        assert self.returncode == status, self.log
        return self.log

    def stop(self):
        self.send_signal(signal.SIGTERM)
        return self.wait_for_exit(128 + signal.SIGTERM)

    @property
    def contribution_stats(self):
        last = max(self.output.glob("checkpoints/step-*"), key=lambda path: int(path.name[5:]))
        return json.loads(json.loads((last / "state.json").read_text())["state"]["swarm"])

    @property
    def sent_bytes(self):
        return int(re.search(r"having sent ([\d,]+) bytes", self.log)[1].replace(",", ""))


class Swarm:
    """A swarm that trains the recipe of `training_run`. `__exit__` kills its processes."""

    def __init__(self, training_run, *settings, name="swarm", listen=None):
        self.training_run, self.name, self.processes = training_run, name, []
        self.directory = training_run.directory / name
        self.address = listen or find_free_address()
        arguments = [
            self.directory,
            "--recipe",
            training_run.recipe,
            "--listen",
            self.address,
            *settings,
        ]
        run_program("swarm", "init", *arguments)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
            process.wait()

    def invite(self, name, *arguments):
        file = self.training_run.directory / f"{self.name}-{name}.invite"
        file.write_text(run_program("swarm", "invite", self.directory, name, *arguments).stdout)
        return file

    def start(self, command, source, name, *settings, **options):
        name = f"{self.name}-{name}"
        output = f"output={self.training_run.directory / name}"
        return Process(self, name, command, source, output, *settings, **options)

    def host(self, *settings, **options):
        return self.start("host", self.directory, "host", *settings, **options)

    def join(self, name, *settings, **options):
        return self.start("join", self.invite(name), name, *settings, **options)


def assert_peers_converge(peers):
    """Waits for `peers` to exit, and asserts that their digests and weights are equal."""
    for peer in peers:
        peer.wait_for_exit()
    assert len({peer.contribution_stats["digest"] for peer in peers}) == 1
    first, *others = (load_weights(peer.output / "model") for peer in peers)
    assert all(other[name].equal(value) for other in others for name, value in first.items())


class Lan:
    """Isolated network namespaces on one bridge. Host N has the address 10.78.0.N."""

    def __init__(self):
        self.names = []

    def get_namespace(self, host):
        return f"tandem{os.getpid()}n{host}"

    def get_command_prefix(self, host):
        return ["ip", "netns", "exec", self.get_namespace(host)]

    def run_ip_batch(self, host, *lines):
        run_ip(
            "netns", "exec", self.get_namespace(host), "ip", "-batch", "-", input="\n".join(lines)
        )

    def add_namespace(self, host):
        run_ip("netns", "add", self.get_namespace(host))
        self.names.append(self.get_namespace(host))

    def connect_host(self, host):
        self.add_namespace(host)
        self.run_ip_batch(
            0,
            f"link add name port{host} type veth peer name eth0 netns {self.get_namespace(host)}",
            f"link set port{host} master main up",
        )
        self.run_ip_batch(
            host, f"address add 10.78.0.{host}/24 dev eth0", "link set eth0 up", "link set lo up"
        )

    def move_to_bridge(self, hosts, bridge):
        self.run_ip_batch(0, *(f"link set port{host} master {bridge}" for host in hosts))

    def limit_bandwidth(self, host, rate):
        for namespace, device in [(host, "eth0"), (0, f"port{host}")]:
            command = f"tc qdisc add dev {device} root tbf rate {rate} burst 64k latency 50ms"
            run_ip("netns", "exec", self.get_namespace(namespace), *command.split())


@contextmanager
def create_lan(hosts):
    """Yields a `Lan`. Its second bridge, `partition`, is the other side of a network partition."""
    network = Lan()
    try:
        try:
            network.add_namespace(0)
            network.run_ip_batch(
                0, *(f"link add name {name} up type bridge" for name in ("main", "partition"))
            )
        except (OSError, AssertionError) as error:
            pytest.skip(f"network namespaces cannot be made here: {error}")
        for host in range(1, hosts + 1):
            network.connect_host(host)
        yield network
    finally:
        for name in network.names:
            run_ip("netns", "delete", name, status=None)


async def forward_port(host, port, inner_port, delay):
    """Forwards `port` to `inner_port` on loopback, and delays all bytes by `delay` seconds."""

    async def copy_stream(reader, writer):
        loop = asyncio.get_running_loop()
        with suppress(OSError):
            while data := await reader.read(1 << 16):
                loop.call_later(delay, lambda data=data: writer.is_closing() or writer.write(data))
        loop.call_later(delay, writer.close)

    async def serve(reader, writer):
        with suppress(OSError):
            inner_reader, inner_writer = await asyncio.open_connection("127.0.0.1", inner_port)
            await asyncio.gather(
                copy_stream(reader, inner_writer), copy_stream(inner_reader, writer)
            )
        writer.close()

    await (await asyncio.start_server(serve, host, port)).serve_forever()


if __name__ == "__main__":
    asyncio.run(forward_port(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), float(sys.argv[4])))
