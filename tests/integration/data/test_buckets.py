"""Objects and data on a real S3 server and on a GCS emulator."""

import contextlib
import gzip
import json
import os
import random
import socket
import socketserver
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from program import BIN, run_program


def run_bucket_calls(bucket, *calls, prefix="/runs/a", status=0, env=None):
    """Runs `calls` concurrently. Returns their results, or stderr if `status` is not 0."""
    completed = run_program(
        bucket.address + prefix,
        *(json.dumps(list(map(str, call))) for call in calls),
        program="probe_bucket",
        env={**bucket.env, **(env or {})},
        status=status,
    )
    if status != 0:
        return completed.stderr
    assert all("Downloading" in line or "again" in line for line in completed.stderr.splitlines())
    return json.loads(completed.stdout)


def test_objects(bucket, tmp_path):
    assert run_bucket_calls(bucket, ["list", ""], ["read", "x"], ["remove", "x"]) == [
        {},
        None,
        None,
    ]
    bucket.write("runs/ab", b"sibling")
    texts = {"x": "hello", "empty": "", "d/é +%41&.txt": "é", "d/e/f": "deep", "dd": "near"}
    run_bucket_calls(bucket, *(["write", key, text] for key, text in texts.items()))
    sizes = {key: len(text.encode()) for key, text in texts.items()}
    assert bucket.list("runs/a/") == {f"runs/a/{key}": size for key, size in sizes.items()}
    assert run_bucket_calls(bucket, *(["read", key] for key in texts)) == list(texts.values())
    nested_sizes = {"é +%41&.txt": 2, "e/f": 4}
    assert run_bucket_calls(bucket, ["list", ""], ["list", "d"], ["list", "d/"]) == [
        sizes,
        nested_sizes,
        nested_sizes,
    ]
    assert run_bucket_calls(bucket, ["list", ""], prefix="")[0] == bucket.list()

    run_bucket_calls(bucket, ["copy", "d/e/f", "c/y"], ["download", "x", tmp_path / "new/x"])
    assert bucket.read("runs/a/c/y") == b"deep"
    assert (tmp_path / "new/x").read_text() == "hello"
    run_bucket_calls(bucket, ["remove", "x"], ["remove_prefix", "d"], ["remove_prefix", "none"])
    assert sorted(bucket.list()) == ["runs/a/c/y", "runs/a/dd", "runs/a/empty", "runs/ab"]
    for call in ["copy", "x", "y"], ["download", "x", tmp_path / "lost"]:
        assert f"{bucket.address}/runs/a/x: there is no such" in run_bucket_calls(
            bucket, call, status=2
        )


@pytest.mark.parametrize("size", [10 << 20, (21 << 20) + 1])
def test_multipart_upload_and_download(bucket, tmp_path, size):
    content = random.Random(size).randbytes(size)
    (tmp_path / "up").write_bytes(content)
    run_bucket_calls(bucket, ["upload", tmp_path / "up", "big"])
    assert bucket.read("runs/a/big") == content
    run_bucket_calls(bucket, ["download", "big", tmp_path / "down"])
    assert (tmp_path / "down").read_bytes() == content


def test_missing_bucket_is_an_error(bucket):
    bucket.address = bucket.address[:5] + "lost"
    for call in ["list", ""], ["read", "x"], ["remove", "x"]:
        assert f"there is no bucket {bucket.address};" in run_bucket_calls(bucket, call, status=2)


def test_wrong_credentials(s3):
    bucket = s3()
    for env in {"AWS_SECRET_ACCESS_KEY": "wrong-one"}, {"AWS_ACCESS_KEY_ID": "nobody"}:
        for call in ["list", ""], ["read", "x"], ["write", "x", "y"]:
            message = run_bucket_calls(bucket, call, status=2, env=env)
            assert f"{bucket.address}/runs/a" in message and "set AWS_ACCESS_KEY_ID" in message
            assert "wrong-one" not in message


class TcpProxy(socketserver.ThreadingTCPServer):
    """A TCP proxy for a bucket's server.

    `hook` receives each chunk in both directions, and closes the connection by returning true.
    """

    daemon_threads = True

    def __init__(self, bucket, hook):
        super().__init__(("127.0.0.1", 0), socketserver.BaseRequestHandler)
        self.port, self.hook = int(bucket.url.rsplit(":", 1)[1]), hook
        url = f"http://127.0.0.1:{self.server_address[1]}"
        self.env = {name: url for name, value in bucket.env.items() if value == bucket.url}
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def finish_request(self, request, client_address):
        with socket.create_connection(("127.0.0.1", self.port)) as server:
            threading.Thread(
                target=self.forward_chunks, args=[server, request], daemon=True
            ).start()
            self.forward_chunks(request, server)

    def forward_chunks(self, source, sink):
        with contextlib.suppress(OSError):
            while (chunk := source.recv(1 << 18)) and not self.hook(chunk):
                sink.sendall(chunk)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)


def make_hook_after_bytes(count, action):
    """Returns a hook that calls `action` once, when `count` bytes have been transferred."""
    remaining_bytes = [count]

    def hook(chunk):
        remaining_bytes[0] -= len(chunk)
        return remaining_bytes[0] <= 0 < remaining_bytes[0] + len(chunk) and action()

    return hook


def test_a_dropped_connection_is_retried(bucket):
    with TcpProxy(bucket, make_hook_after_bytes(1, lambda: True)) as proxy:
        run_bucket_calls(bucket, ["write", "x", "hello"], env=proxy.env)
    with TcpProxy(bucket, make_hook_after_bytes(1, lambda: True)) as proxy:
        assert run_bucket_calls(bucket, ["read", "x"], env=proxy.env) == ["hello"]


def test_an_interrupted_upload_keeps_the_old_object(bucket, tmp_path):
    bucket.write("runs/a/x", b"old")
    file = tmp_path / "big"
    file.touch()
    os.truncate(file, 200 << 20)
    with TcpProxy(bucket, make_hook_after_bytes(11 << 20, lambda: process.kill())) as proxy:
        call = json.dumps(["upload", str(file), "x"])
        process = subprocess.Popen(
            [BIN / "probe_bucket", f"{bucket.address}/runs/a", call],
            env={**os.environ, **bucket.env, **proxy.env},
        )
        assert process.wait() == -9
    assert bucket.read("runs/a/x") == b"old"

    with TcpProxy(bucket, make_hook_after_bytes(1, lambda: os.truncate(file, 21 << 20))) as proxy:
        assert "was truncated" in run_bucket_calls(
            bucket, ["upload", file, "x"], env=proxy.env, status=1
        )
    assert bucket.read("runs/a/x") == b"old"
    assert bucket.list() == {"runs/a/x": 3}


def test_an_object_that_is_replaced_while_it_is_downloaded(s3, tmp_path):
    bucket = s3()
    bucket.write("runs/a/x", b"old")

    def hook(chunk):
        if chunk.startswith(b"GET"):
            bucket.write("runs/a/x", b"new!")

    with TcpProxy(bucket, hook) as proxy:
        message = run_bucket_calls(
            bucket, ["download", "x", tmp_path / "x"], env=proxy.env, status=2
        )
    assert "changed while being read" in message
    assert not list(tmp_path.iterdir())


def probe_sources(bucket, command, *paths, status=0, env=None):
    options = {"program": "probe_sources", "env": {**bucket.env, **(env or {})}, "status": status}
    completed = run_program(command, "auto", "text", *paths, **options)
    return (
        completed.stderr if status else [json.loads(line) for line in completed.stdout.splitlines()]
    )


def make_record(text):
    return json.dumps({"text": text}).encode()


def test_files_prefixes_globs_and_braces(bucket):
    keys = [
        "d/a1.jsonl",
        "d/a2.jsonl.gz",
        "d/sub/b.JSONL",
        "d/.hidden.jsonl",
        "d/notes.bin",
        "dd.txt",
    ]
    for key in keys:
        bucket.write(
            key, gzip.compress(make_record(key)) if key.endswith("gz") else make_record(key)
        )

    def list_indices(*items):
        files = probe_sources(bucket, "list", *(bucket.address + item for item in items))
        return [keys.index(file["name"].removeprefix(bucket.address + "/")) for file in files]

    assert list_indices("/d/notes.bin", "/d/", "/d/a1.jsonl") == [4, 0, 1, 2]
    assert list_indices("") == [0, 1, 2, 5]
    assert list_indices("/**/b.*", "/d/a?.jsonl", "/{dd.txt,d/a[2-3]*}") == [2, 0, 5, 1]
    assert probe_sources(bucket, "records", f"{bucket.address}/d") == [[key] for key in keys[:3]]
    message = probe_sources(bucket, "list", f"{bucket.address}/d/lost.jsonl", status=2)
    assert f"'{bucket.address}/d/lost.jsonl' matches no data file" in message
    assert "there is no bucket" in probe_sources(
        bucket, "list", bucket.address[:5] + "lost/a", status=2
    )


def test_indexes(bucket, tmp_path):
    for number in range(40):
        bucket.write(f"d/{number}", b"x")
    index = tmp_path / "train.index"
    index.write_text("".join(f"{bucket.address}/d/{number}\r\n" for number in range(40)))
    chunks = []
    with TcpProxy(bucket, chunks.append) as proxy:
        files = probe_sources(bucket, "list", index, env=proxy.env)
    assert [file["format"] for file in files] == ["tfrecord"] * 40
    assert sum(chunk.startswith((b"GET", b"HEAD")) for chunk in chunks) < 20

    # An index's entries inherit its URL's settings. Listing and lookup return the same fingerprint.
    bucket.write("lists/train.index", b"../d/39\n")
    address = bucket.address.replace("://", "://anonymous@") + "/lists/train.index"
    query = f"?endpoint_override={bucket.url.removeprefix('http://')}&scheme=http"
    with TcpProxy(bucket, lambda _: True) as failing_proxy:
        assert probe_sources(bucket, "list", address + query, env=failing_proxy.env) == files[39:]


def test_an_object_is_downloaded_once_and_again_when_it_changes(bucket, tmp_path):
    env, address = {"TANDEM_CACHE": str(tmp_path)}, f"{bucket.address}/a.jsonl"
    chunks = []
    with TcpProxy(bucket, chunks.append) as proxy, ThreadPoolExecutor() as pool:
        for text in "first", "other":
            bucket.write("a.jsonl", make_record(text))
            reads = [
                pool.submit(probe_sources, bucket, "records", address, env={**env, **proxy.env})
                for _ in range(2)
            ]
            assert [read.result() for read in reads] == [[[text]]] * 2
            assert sum(make_record(text) in chunk for chunk in chunks) == 1
