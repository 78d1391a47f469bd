"""The client of tests/drivers/fork_server.cpp, which starts a program without initializing it."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from functools import cache

MAX_REQUEST_BYTES = 1 << 16
# Libraries read these as they are loaded, so each combination of values has its own server.
LOAD_TIME_PREFIXES = ("ATEN_", "CUDA_", "GOMP_", "KMP_", "LD_", "MKL_", "OMP_")


class ForkServer:
    """It exits when this process does, since that closes its socket."""

    def __init__(self, program, load_time_variables):
        self.lock = threading.Lock()
        self.socket, server_socket = socket.socketpair(type=socket.SOCK_SEQPACKET)
        preload = {"LD_PRELOAD": str(program.with_name("libfork_server.so"))}
        with server_socket:
            self.process = subprocess.Popen(
                [program], stdin=server_socket, env=dict(load_time_variables) | preload
            )

    def receive_integer(self, timeout):
        self.socket.settimeout(timeout)
        reply = self.socket.recv(4)
        assert reply, "the fork server has exited"
        return int.from_bytes(reply, sys.byteorder)

    def run(self, request, streams, timeout):
        """Returns the exit status as `subprocess` reports it."""
        socket.send_fds(self.socket, [request], [stream.fileno() for stream in streams])
        pid = self.receive_integer(timeout=None)
        try:
            return os.waitstatus_to_exitcode(self.receive_integer(timeout))
        except BaseException:
            os.kill(pid, signal.SIGKILL)
            self.receive_integer(timeout=None)
            raise


get_server = cache(ForkServer)


def run_forked(command, env, timeout, cwd=None):
    """Like `subprocess.run` with captured text output. Returns None if no server can run it."""
    strings = [os.path.abspath(cwd or "."), str(len(command)), *command]
    strings += [f"{name}={value}" for name, value in env.items()]
    request = b"".join(os.fsencode(string) + b"\0" for string in strings)
    if len(request) > MAX_REQUEST_BYTES or "LD_PRELOAD" in env:
        return None
    variables = tuple(
        item for item in sorted(env.items()) if item[0].startswith(LOAD_TIME_PREFIXES)
    )
    server = get_server(command[0], variables)
    if not server.lock.acquire(blocking=False):
        return None
    try:
        with (
            open(os.devnull) as stdin,
            tempfile.TemporaryFile("w+", encoding="utf-8") as stdout,
            tempfile.TemporaryFile("w+", encoding="utf-8") as stderr,
        ):
            status = server.run(request, [stdin, stdout, stderr], timeout)
            stdout.seek(0)
            stderr.seek(0)
            return subprocess.CompletedProcess(command, status, stdout.read(), stderr.read())
    finally:
        server.lock.release()
