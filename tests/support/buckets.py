"""An S3 server and a GCS emulator on loopback, and clients for them that do not use Arrow."""

import contextlib
import itertools
import json
import os
import socket
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from urllib.parse import quote, urlencode
from urllib.request import ProxyHandler, Request, build_opener
from xml.etree import ElementTree

HOST = "127.0.0.1"
KEY, SECRET = "test-key", "test/secret"
# With these variables, no client contacts a metadata server or reads the user's settings.
ISOLATED_ENV = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "AWS_ACCESS_KEY_ID": KEY,
    "AWS_SECRET_ACCESS_KEY": SECRET,
    "AWS_SESSION_TOKEN": "",
    "AWS_ENDPOINT_URL_S3": "",
    "AWS_REGION": "us-east-1",
    "no_proxy": HOST,
}
BUCKET_COUNTER = itertools.count()


def send_request(method, url, body=None, content_type="application/octet-stream"):
    opener = build_opener(ProxyHandler({}))
    with opener.open(
        Request(url, body, {"Content-Type": content_type}, method=method), timeout=60
    ) as response:
        return response.read()


def find_free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in sockets]


class S3Bucket:
    """A new key prefix in one bucket: SeaweedFS delays a second bucket for its first 15 seconds."""

    def __init__(self, url):
        self.url, self.prefix = url, f"{next(BUCKET_COUNTER)}/"
        self.address = f"s3://tests/{self.prefix[:-1]}"
        self.env = {**ISOLATED_ENV, "AWS_ENDPOINT_URL": url}

    def get_object_url(self, key):
        return f"{self.url}/tests/{quote(self.prefix + key)}"

    def list(self, prefix=""):
        """Maps each key that starts with `prefix` to its object's size. Omits directory markers."""
        sizes, query = {}, {"list-type": 2, "prefix": self.prefix + prefix}
        while True:
            page = ElementTree.fromstring(
                send_request("GET", f"{self.url}/tests?{urlencode(query)}")
            )
            for item in page.iterfind("{*}Contents"):
                key = item.findtext("{*}Key", "")
                if not key.endswith("/"):
                    sizes[key.removeprefix(self.prefix)] = int(item.findtext("{*}Size", ""))
            query["continuation-token"] = page.findtext("{*}NextContinuationToken")
            if not query["continuation-token"]:
                return sizes

    def read(self, key):
        return send_request("GET", self.get_object_url(key))

    def write(self, key, content):
        send_request("PUT", self.get_object_url(key), content)

    def delete(self, key):
        send_request("DELETE", self.get_object_url(key))


class GcsBucket:
    def __init__(self, url):
        name = f"tests-{next(BUCKET_COUNTER)}"
        self.url, self.address = url, f"gs://{name}"
        self.env = {**ISOLATED_ENV, "STORAGE_EMULATOR_HOST": url}
        self.objects = f"storage/v1/b/{name}/o"
        body = json.dumps({"name": name}).encode()
        send_request("POST", f"{url}/storage/v1/b?project=test", body, "application/json")

    def list(self, prefix=""):
        page = json.loads(send_request("GET", f"{self.url}/{self.objects}?prefix={quote(prefix)}"))
        return {item["name"]: int(item["size"]) for item in page["items"]}

    def read(self, key):
        return send_request("GET", f"{self.url}/download/{self.objects}/{quote(key, '')}?alt=media")

    def write(self, key, content):
        query = urlencode({"uploadType": "media", "name": key})
        send_request("POST", f"{self.url}/upload/{self.objects}?{query}", content)

    def delete(self, key):
        send_request("DELETE", f"{self.url}/{self.objects}/{quote(key, '')}")


@contextlib.contextmanager
def run_server(command, directory, *steps):
    """Starts a server, and retries each function in `steps` until it succeeds."""
    log = directory / "server.log"
    with log.open("w") as out:
        server = subprocess.Popen(command, cwd=directory, stdout=out, stderr=out)
    try:
        deadline = time.monotonic() + 90
        for step in steps:
            while not try_step(step):
                assert server.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.05)
        yield
    finally:
        server.kill()
        server.wait()


def try_step(step):
    try:
        step()
    except OSError:
        return False
    return True


@contextlib.contextmanager
def run_s3_server(directory):
    """SeaweedFS. It serves unsigned requests, which the helpers send, and checks signed ones."""
    actions = ["Admin", "Read", "Write", "List"]
    keys = [{"accessKey": KEY, "secretKey": SECRET}]
    identities = [
        {"name": "anonymous", "actions": actions},
        {"name": "test", "actions": actions, "credentials": keys},
    ]
    (directory / "s3.json").write_text(json.dumps({"identities": identities}))
    # SeaweedFS creates its first volume immediately, but blocks requests for 15 seconds to add
    # more.
    (directory / "master.toml").write_text("[master.volume_growth]\ncopy_1 = 1\n")
    components = ["master", "volume", "filer", "s3"]
    names = [f"{component}.port{suffix}" for component in components for suffix in ("", ".grpc")]
    ports = dict(zip(names, find_free_ports(len(names)), strict=True))
    flags = {
        **ports,
        "ip": HOST,
        "ip.bind": HOST,
        "dir": ".",
        "master.telemetry": "false",
        "master.peers": "none",
        "volume.max": 100,
        "volume.minFreeSpace": 0,
        "filer.localSocket": "filer.sock",
        "s3": "true",
        "s3.config": "s3.json",
        "s3.localSocket": "s3.sock",
        "s3.port.iceberg": 0,
    }
    command = [Path(sys.executable).with_name("weed"), "server"]
    command += [f"-{name}={value}" for name, value in flags.items()]
    url = f"http://{HOST}:{ports['s3.port']}"
    create, make_bucket = partial(send_request, "PUT", f"{url}/tests"), partial(S3Bucket, url)
    try:
        with run_server(command, directory, create, lambda: make_bucket().write("ready", b"yes")):
            yield make_bucket
    finally:
        for component in components:
            port = ports[f"{component}.port.grpc"]
            Path(f"/tmp/seaweedfs-{component}-grpc-{port}.sock").unlink(missing_ok=True)


@contextlib.contextmanager
def run_gcs_server(directory):
    (port,) = find_free_ports(1)
    command = [sys.executable, "-m", "gcp_storage_emulator", "start", "--no-store-on-disk"]
    command += ["--host", HOST, "--port", str(port)]
    make_bucket = partial(GcsBucket, f"http://{HOST}:{port}")
    with run_server(command, directory, make_bucket):
        yield make_bucket
