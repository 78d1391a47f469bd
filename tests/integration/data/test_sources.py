"""Parquet, TFRecord and remote files, as their reference libraries write and serve them."""

import gzip
import hashlib
import json
import random
import re
import struct
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

# Import torch before PyPI's wheels, which would load the system's older C++ library.
import torch  # noqa: F401

# isort: split
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from program import run_program
from tfrecord.writer import TFRecordWriter


def probe_sources(command, *paths, fields="text", format="auto", **options):
    completed = run_program(command, format, fields, *paths, program="probe_sources", **options)
    return [json.loads(line) for line in completed.stdout.split("\n")[:-1]]


def list_names(*paths, **options):
    return [file["name"].rsplit("/", 1)[1] for file in probe_sources("list", *paths, **options)]


def read_texts(*paths):
    return [text for (text,) in probe_sources("records", *paths)]


def expect_error(command, *paths, fields="text"):
    return run_program(command, "auto", fields, *paths, program="probe_sources", status=2).stderr


@pytest.mark.parametrize("compression", ["none", "snappy", "zstd"])
def test_parquet(tmp_path, compression):
    rng = random.Random(0)
    values = [rng.choice([None, "", "é世", "a\r\n" * rng.randrange(99)]) for _ in range(3000)]
    table = pa.table(
        {
            "id": range(len(values)),
            "plain": values,
            "large": pa.array(values, pa.large_string()),
            "coded": pa.array(values).dictionary_encode(),
            "meta": [{"body": value} if value else None for value in values],
            "none": pa.nulls(len(values)),
        }
    )
    path = tmp_path / "A.PARQUET"
    settings = {"use_dictionary": ["coded"], "data_page_size": 512, "write_batch_size": 16}
    with pq.ParquetWriter(path, table.schema, compression=compression, **settings) as writer:
        writer.write_table(table[:0])
        writer.write_table(table, row_group_size=700)
    records = probe_sources("records", tmp_path, fields="coded,large,plain,meta.body,none")
    assert records == [[value or ""] * 4 + [""] for value in values]


def test_parquet_errors(tmp_path):
    path = tmp_path / "a.parquet"
    table = pa.table({"id": [1, 2], "list": [["a"], []], "raw": [b"a", b"\xff"], "b": ["xyz", "c"]})
    pq.write_table(table, path, write_page_checksum=True, compression="none")
    assert "the field 'id' is 1; it must be text" in expect_error("records", path, fields="id")
    assert "one of its fields: id, list, raw, b" in expect_error("records", path, fields="c")
    assert "a.parquet, row 2: the column 'raw' is not UTF" in expect_error(
        "records", path, fields="raw"
    )
    original = path.read_bytes()
    for corrupt in (original.replace(b"xyz", b"xyZ"), original[:-5], b""):
        path.write_bytes(corrupt)
        assert "corrupt or truncated" in expect_error("records", path, fields="b")


def write_tfrecord(path, records):
    writer = TFRecordWriter(str(path))
    for ids in records:
        writer.write({"label": (1.5, "float"), "text": (ids, "int"), "url": (b"a", "byte")})
    writer.close()
    return path


def frame_record(payload):
    parts = (struct.pack("<Q", len(payload)), payload)
    return b"".join(part + TFRecordWriter.masked_crc(part) for part in parts)


def encode_field(number, content):
    return bytes([number << 3 | 2, len(content)]) + content


@pytest.mark.parametrize("compress", [bytes, gzip.compress, zlib.compress])
def test_tfrecord(tmp_path, compress):
    rng = random.Random(0)
    records = [[rng.getrandbits(rng.randrange(32)) for _ in range(n)] for n in (0, 1, 9, 50_000)]
    path = write_tfrecord(tmp_path / "a.tfrecords", records)
    unpacked = encode_field(
        1,
        encode_field(
            1, encode_field(1, b"text") + encode_field(2, encode_field(3, b"\x08\x05\x08\xac\x02"))
        ),
    )
    path.write_bytes(compress(path.read_bytes() + frame_record(unpacked)))
    assert probe_sources("ids", path) == [*records, [5, 300]]


def test_a_tfrecord_may_start_like_a_compressed_file(tmp_path):
    path = tmp_path / "a.tfrecord"
    overhead = len(write_tfrecord(path, [[1] * 30_000]).read_bytes()) - 16 - 30_000
    for start in (b"\x1f\x8b", b"\x78\x9c"):
        ids = [1] * (int.from_bytes(start, "little") - overhead)
        assert write_tfrecord(path, [ids]).read_bytes().startswith(start)
        assert probe_sources("ids", path) == [ids]


def test_tfrecord_corruption_is_detected_at_any_offset(tmp_path):
    path = write_tfrecord(tmp_path / "a.tfrecord", [[1, 2], [3, 4]])
    original = path.read_bytes()
    for offset in range(len(original) // 2 + 1, len(original), 3):
        for corrupt in (
            original[:offset],
            original[:offset] + bytes([original[offset] ^ 4]) + original[offset + 1 :],
        ):
            path.write_bytes(corrupt)
            assert "a.tfrecord, record 2: " in expect_error("ids", path)


def test_tfrecord_errors(tmp_path):
    path = write_tfrecord(tmp_path / "a.tfrecord", [[1], [-1]])
    assert "record 2: the feature 'text' contains -1" in expect_error("ids", path)
    assert "contains bytes or floats" in expect_error("ids", path, fields="url")
    assert "label" in expect_error("ids", path, fields="input_ids")
    path.write_bytes(frame_record(b"\x0a\x7f"))
    assert "not a tf.train.Example" in expect_error("ids", path)


def test_an_index_lists_files(tmp_path):
    (tmp_path / "data").mkdir()
    for number, name in enumerate(["data/a", "data/b.tfrecords", "c"]):
        write_tfrecord(tmp_path / name, [[number]])
    index = tmp_path / "data/train.INDEX"
    index.write_text(f"\ufeff{tmp_path}/data/b.tfrecords\r\n\r\n a \r\nc")
    assert probe_sources("ids", index, cwd=tmp_path) == [[1], [0], [2]]
    assert list_names(tmp_path / "data") == ["b.tfrecords"]
    assert list_names(tmp_path / "data", format="tfrecord") == ["a", "b.tfrecords"]
    for content, message in [
        ("a\nlost", "train.INDEX:2: "),
        ("train.INDEX", "cannot list another"),
        ("\n", "lists no file"),
        ("ftp://host/a.tfrecords", "ftp:// URLs are not supported"),
    ]:
        index.write_text(content)
        assert message in expect_error("list", index)


def test_braces():
    assert list_names("http://a/{08..10}-{x,y}") == ["08-x", "08-y", "09-x", "09-y", "10-x", "10-y"]
    assert list_names("http://a/{10..8}{b}{") == ["10{b}{", "9{b}{", "8{b}{"]
    assert "more than 1,000,000" in expect_error("list", "http://a/{0..4000000000}")
    assert "cannot be searched" in expect_error("list", "http://a/*.jsonl")


class Server(ThreadingHTTPServer):
    """Serves `files` on loopback, with range requests, and records each request."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.requests = {}, []
        # If set, sends this many bytes of the next body, then returns 404 until it is reset.
        self.truncate_at = None
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def stop(self):
        self.shutdown()
        self.server_close()

    def respond(self, path, query, headers):
        if path not in self.files or self.truncate_at == 0:
            return 404, {}, b""
        body = self.files[path]
        reply = {"ETag": hashlib.sha256(body).hexdigest()}
        if "Range" not in headers:
            return 200, reply, body
        start = int(headers["Range"][6:-1])
        if start >= len(body):
            return 416, {}, b""
        reply["Content-Range"] = f"bytes {start}-{len(body) - 1}/{len(body)}"
        return 206, reply, body[start:]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, url = self.server, urlsplit(self.path)
        server.requests.append((unquote(url.path), self.headers))
        status, headers, body = server.respond(url.path, parse_qs(url.query), self.headers)
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body[: server.truncate_at])
        server.truncate_at = server.truncate_at and 0

    def log_message(self, *_):
        pass


class Hub(Server):
    """The repository me/corpus, in pages of two entries, with its files on another server."""

    def __init__(self, storage):
        super().__init__()
        self.storage, self.commit, self.kind = storage, "a" * 40, "datasets"

    def respond(self, path, query, headers):
        api = f"/api/{self.kind}/me/corpus/"
        resolve = f"/{self.kind}/me/corpus/resolve/{self.commit}/".removeprefix("/models")
        if path in (api + "revision/main", api + "revision/refs%2Fconvert%2Fparquet"):
            return 200, {}, json.dumps({"id": "me/corpus", "sha": self.commit}).encode()
        if path.startswith(api + "revision/"):
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        if path.startswith(tree := api + "tree/" + self.commit):
            return self.list_page(path, unquote(path.removeprefix(tree))[1:], query)
        if path.startswith(resolve):
            self.storage.files["/blob"] = self.files[unquote(path.removeprefix(resolve))]
            return 302, {"Location": self.storage.url + "/blob"}, b""
        return 401, {"X-Error-Code": "RepoNotFound"}, b""

    def list_page(self, path, prefix, query):
        recursive = query["recursive"] == ["true"]
        entries = {}
        for name, body in sorted(self.files.items()):
            parts = name.split("/")
            for depth in range(1, len(parts) + 1):
                parent, entry_path = "/".join(parts[: depth - 1]), "/".join(parts[:depth])
                if parent == prefix or (
                    recursive and entry_path.startswith(prefix and prefix + "/")
                ):
                    entries[entry_path] = {
                        "type": "directory",
                        "path": entry_path,
                        "oid": "0" * 40,
                        "size": 0,
                    }
            if name in entries:
                lfs = {"oid": hashlib.sha256(body).hexdigest(), "size": len(body), "pointerSize": 9}
                entries[name].update(type="file", size=len(body), lfs=lfs)
        if not entries:
            return 404, {"X-Error-Code": "EntryNotFound"}, b""
        end = int(query.get("cursor", [0])[0]) + 2
        link = f'<{self.url}{path}?recursive={query["recursive"][0]}&cursor={end}>; rel="next"'
        body = json.dumps(list(entries.values())[end - 2 : end]).encode()
        return 200, {"Link": link} if end < len(entries) else {}, body


def format_jsonl(*texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()


@pytest.fixture
def server(tmp_path, monkeypatch):
    for name in ("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE", "HF_HUB_DISABLE_IMPLICIT_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TANDEM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    monkeypatch.setenv("no_proxy", "*")
    server = Server()
    yield server
    server.stop()


@pytest.fixture
def hub(server, monkeypatch):
    hub = Hub(server)
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    files = ["en/a 0.jsonl", "en/a 1.jsonl", "en/more/b.jsonl", "en/.old/c.jsonl", "de/d.jsonl"]
    hub.files = {name: format_jsonl(name) for name in [*files, "README.md", ".gitattributes"]}
    yield hub
    hub.stop()


def test_web_files_are_downloaded_once(server):
    server.files = {
        f"/d/{n:02}.jsonl.gz": gzip.compress(format_jsonl(str(n))) for n in range(9, 12)
    }
    url = server.url + "/d/{09..11}.jsonl.gz?key=1"
    assert [file["format"] for file in probe_sources("list", url)] == ["jsonl"] * 3
    assert not server.requests
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(read_texts, [url] * 4)) == [["9", "10", "11"]] * 4
    assert sum(headers["If-None-Match"] is None for _, headers in server.requests) == 3
    assert not any("Authorization" in headers for _, headers in server.requests)

    server.files["/d/all.index"] = f"11.jsonl.gz\n{server.url}/d/09.jsonl.gz\n".encode()
    assert read_texts(server.url + "/d/all.index") == ["11", "9"]
    server.stop()
    assert read_texts(server.url + "/d/all.index", url) == ["11", "9", "9", "10", "11"]


@pytest.mark.parametrize("new_text", ["a" * 99, "b" * 99, "c"])
def test_a_download_resumes_unless_the_file_has_changed(server, new_text):
    server.files["/a.jsonl"], server.truncate_at = format_jsonl("a" * 99), 50
    assert "cannot download" in expect_error("records", server.url + "/a.jsonl")
    server.files["/a.jsonl"], server.truncate_at, server.requests = format_jsonl(new_text), None, []
    assert read_texts(server.url + "/a.jsonl") == [new_text]
    ranges = [headers["Range"] for _, headers in server.requests]
    assert ranges == (["bytes=50-"] if new_text[0] == "a" else ["bytes=50-", None])


def test_http_errors(server):
    error = expect_error(
        "records", server.url.replace("//", "//me:secret@") + "/a.jsonl?key=secret"
    )
    assert (
        f"cannot download {server.url}/a.jsonl: the server responded with HTTP status 404" in error
    )
    assert "secret" not in error
    server.files["/a.index"] = b"/data/a.jsonl"
    assert "is a local path" in expect_error("list", server.url + "/a.index")


def test_the_mock_hub_is_compatible_with_huggingface_hub(hub):
    from huggingface_hub import HfApi

    api = HfApi(endpoint=hub.url, token=False)
    commit = api.dataset_info("me/corpus", revision="main", expand=["sha"]).sha
    assert api.list_repo_files("me/corpus", repo_type="dataset", revision=commit) == sorted(
        hub.files
    )


def test_hub_paths_and_globs(hub):
    english = ["a 0.jsonl", "a 1.jsonl", "b.jsonl"]
    for path, expected in {
        "": ["d.jsonl", *english],
        "/en/": english,
        "/en/*": english,
        "/*/[ad]*.jsonl": ["d.jsonl", *english[:2]],
        "/**/b.jsonl": ["b.jsonl"],
        "/en/a {1..0}.jsonl": english[1::-1],
        "/*.md": ["README.md"],
        "@refs/convert/parquet/de": ["d.jsonl"],
        f"@{hub.commit}/de/d.jsonl": ["d.jsonl"],
    }.items():
        assert list_names("hf://datasets/me/corpus" + path) == expected, path
    assert not hub.storage.requests
    for url, message in {
        "hf://datasets/me/corpus/fr/*.jsonl": "matches no data file",
        "hf://datasets/me/corpus/en/z.jsonl": "matches no data file",
        "hf://datasets/me/corpus@v2/en": "no branch, tag or commit 'v2'",
        "hf://datasets/me/other": "no such dataset",
        "hf://datasets/me": "not of the form",
        "hf://datasets/me/corpus/../a": "not of the form",
    }.items():
        assert message in expect_error("list", url)


@pytest.mark.parametrize("kind", ["datasets", "models"])
def test_hub_files_use_the_hub_cache_and_load_offline(hub, tmp_path, monkeypatch, kind):
    from huggingface_hub import try_to_load_from_cache

    hub.kind = kind
    url = "hf://" + f"{kind}/me/corpus/en/*.jsonl".removeprefix("models/")
    expected = ["en/a 0.jsonl", "en/a 1.jsonl"]
    assert read_texts(url) == expected
    assert {headers["Authorization"] for _, headers in hub.requests} == {"Bearer hf_secret"}
    assert [headers["Authorization"] for _, headers in hub.storage.requests] == [None, None]
    assert try_to_load_from_cache("me/corpus", expected[0], tmp_path / "hub", hub.commit, kind[:-1])

    before = probe_sources("list", url)
    hub.commit, hub.files[expected[1]] = "b" * 40, format_jsonl("new")
    assert [a == b for a, b in zip(before, probe_sources("list", url), strict=True)] == [
        True,
        False,
    ]
    assert read_texts(url) == [expected[0], "new"]
    assert len(hub.storage.requests) == 3

    hub.stop()
    assert read_texts(url) == [expected[0], "new"]
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert read_texts(url) == [expected[0], "new"]
    assert "HF_HUB_OFFLINE is set" in expect_error("list", url.replace("/en/", "/de/"))


def test_no_secret_is_written_to_a_log_recipe_or_report(hub, training_run):
    hub.storage.files["/a.jsonl"] = training_run.corpus.read_bytes()
    url = hub.storage.url.replace("//", "//me:secret1@") + "/a.jsonl?key=secret2"
    sources = [f"data.train={url}", "data.validation=hf://datasets/me/corpus/de"]
    log = training_run.train(*sources, f"eval.tasks=perplexity={url}", "eval.task_limit=1").stderr
    log += run_program(
        "report", training_run.output, "--output", training_run.directory / "report.html"
    ).stderr
    log += training_run.train(f"data.train={url.replace('a.j', 'b.j')}", status=2).stderr
    assert any(headers["Authorization"] == "Bearer hf_secret" for _, headers in hub.requests)
    assert "secret" not in log.replace(str(training_run.directory), "")
    for file in filter(Path.is_file, training_run.directory.rglob("*")):
        assert not re.search(rb"secret[12]|hf_secret", file.read_bytes() + bytes(file)), file

    training_run.recipe = training_run.output / "recipe.yaml"
    assert "pass the complete URL again" in training_run.train(status=2).stderr
    assert "ended at step 6" in training_run.train(*sources, "eval.tasks=[]").stderr


@pytest.mark.parametrize("validator", ["ETag", "Last-Modified", None])
def test_a_web_file_is_revalidated(server, validator):
    statuses = []

    def respond(path, query, headers):
        body = server.files[path]
        version = f"Mon, {len(body):02} Jan 2024 00:00:00 GMT"
        is_current = version in (headers["If-None-Match"], headers["If-Modified-Since"])
        statuses.append(304 if is_current else 200)
        return statuses[-1], {validator: version} if validator else {}, b"" if is_current else body

    server.respond = respond
    for text in ("old", "old", "newer"):
        server.files["/a.jsonl"] = format_jsonl(text)
        assert read_texts(server.url + "/a.jsonl") == [text]
    assert statuses == [200, 304 if validator else 200, 200]


def test_a_hub_dataset_loads_its_train_split(hub):
    splits = ["train-00000-of-00001", "test-00000-of-00001", "validation-0", "unsupervised-0"]
    hub.files = {f"data/{split}.jsonl": format_jsonl(split) for split in splits}
    hub.files["dataset_infos.json"] = b"{}"
    for path in ("", "/data", "/data/*"):
        assert read_texts("hf://datasets/me/corpus" + path) == splits[:1]
    assert read_texts("hf://datasets/me/corpus/data/test-*") == splits[1:2]
    hub.commit, hub.files = "b" * 40, {"test.jsonl": format_jsonl("test")}
    assert "no train split" in expect_error("list", "hf://datasets/me/corpus")


def test_a_corrupted_hub_file_is_rejected_and_not_cached(hub, tmp_path):
    url = "hf://datasets/me/corpus/de/d.jsonl"
    probe_sources("list", url)
    content = hub.files["de/d.jsonl"]
    hub.files["de/d.jsonl"] = content.replace(b"de", b"xx")
    assert "corrupted" in expect_error("records", url)
    assert not list(tmp_path.glob("hub/*/blobs/*"))
    hub.files["de/d.jsonl"] = content
    assert read_texts(url) == ["de/d.jsonl"]


def test_a_gated_dataset_is_reported(hub):
    list_page = hub.list_page

    def list_masked_page(*arguments):
        status, headers, body = list_page(*arguments)
        return status, headers, re.sub(rb"[0-9a-f]{64}", b"*" * 64, body)

    hub.list_page = list_masked_page
    assert "is gated" in expect_error("list", "hf://datasets/me/corpus/de")


def test_a_repository_with_sha256_commits_loads(hub):
    hub.commit = "c" * 64
    assert read_texts("hf://datasets/me/corpus/de") == ["de/d.jsonl"]


def test_eval_prints_no_secret_of_a_url(server, tmp_path):
    from runs import save_random_gpt2

    save_random_gpt2(tmp_path / "model")
    server.files["/a.jsonl"] = format_jsonl("some text")
    url = server.url.replace("//", "//me:secret@") + "/a.jsonl?signature=secret"
    command = ["eval", "model", "--tokenizer=bytes"]
    completed = run_program(*command, "--data", url, "--data", url + "2", "--json", cwd=tmp_path)
    assert list(json.loads(completed.stdout)) == [
        f"{server.url}/a.jsonl",
        f"{server.url}/a.jsonl (2)",
    ]
    assert "secret" not in completed.stderr
    # These errors quote the argument.
    for arguments in (
        [*command, "--task", url],
        ["eval", url, "--data=a"],
        [*command, f"--x={url}"],
    ):
        assert "secret" not in run_program(*arguments, cwd=tmp_path, status=2).stderr


@pytest.mark.parametrize(("profile", "expected"), [("work", "Bearer hf_work"), ("absent", None)])
def test_a_profile_selects_the_token(hub, tmp_path, monkeypatch, profile, expected):
    from huggingface_hub import constants
    from huggingface_hub.utils import _auth

    monkeypatch.setattr(constants, "HF_STORED_TOKENS_PATH", str(tmp_path / "stored_tokens"))
    for name, token in {"oauth-home": "hf_home", "oauth-work": "hf_work", "work": "hf_x"}.items():
        _auth._save_token(token, name)
    probe_sources(
        "list",
        "hf://datasets/me/corpus/de",
        env={"HF_PROFILE": profile, "HF_TOKEN_PATH": str(tmp_path / "token")},
    )
    assert {headers["Authorization"] for _, headers in hub.requests} == {expected}
