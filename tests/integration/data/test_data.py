"""`tandem prepare` on files as other programs write them."""

import gzip
import json
import random
import re
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from program import run_program

CONFIG = {"model_type": "gpt2", "vocab_size": 257, "n_embd": 8, "n_head": 1, "n_layer": 1}


@pytest.fixture
def prepare(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    recipe = {
        "model": {"config": "config.json"},
        "tokenizer": "bytes",
        "data": {"length": 4, "holdout": 0, "shuffle": False},
        "output": "out",
    }
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))

    def run(name, content, *arguments, **kwargs):
        (tmp_path / name).write_bytes(content)
        command = ["prepare", "recipe.yaml", f"data.train={name}", *arguments]
        return run_program(*command, cwd=tmp_path, **kwargs)

    return run


def format_jsonl(texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()


def compress_zstd(content):
    """A frame of one uncompressed block (RFC 8878), as Python before 3.14 has no zstd."""
    header = b"\x28\xb5\x2f\xfd\x20" + bytes([len(content)])
    return header + (len(content) << 3 | 1).to_bytes(3, "little") + content


def test_show_prints_inputs_and_targets(prepare, tmp_path):
    completed = prepare("a.jsonl", format_jsonl(["a\n\x1b", "", "é\\"]), "--show", 9)
    assert completed.stdout.splitlines() == [
        "train: 1 file, 2 documents, 6 targets, 2 sequences; dropped 1 empty document",
        "",
        "sequence 0: 4 inputs, 4 targets",
        r"  a⟦\n\x1b⟪<|endoftext|>⟫⟧",
        r"  \xc3⟦\xa9⟧",
        "",
        "sequence 1: 2 inputs, 2 targets",
        r"  \xa9⟦\\⟪<|endoftext|>⟫⟧",
    ]
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("suffix", "compress"), [(".gz", gzip.compress), (".ZST", compress_zstd)])
def test_compressed_input_has_the_same_sequences(prepare, suffix, compress):
    content = format_jsonl(["one", "two", "three"])
    joined = compress(content[:20]) + compress(content[20:])
    expected = prepare("a.jsonl", content, "--show", 9).stdout
    assert prepare("a.jsonl" + suffix, joined, "--show", 9).stdout == expected
    assert "corrupt or truncated" in prepare("a.jsonl" + suffix, joined[:-3], status=2).stderr


def test_special_tokens_are_parsed_only_if_requested(prepare):
    for setting, expected in (("false", " 15 targets"), ("true", " 3 targets")):
        completed = prepare("a.txt", b"a<|endoftext|>b", f"data.parse_special_tokens={setting}")
        assert expected in completed.stdout


def test_a_split_is_held_out_by_default(prepare):
    assert prepare("a.txt", b"a" * 199, "data.holdout=auto").stdout.splitlines() == [
        "train: 1 file, 1 document, 188 targets, 47 sequences",
        "validation holdout: 1 document, 9 targets, 3 sequences",
    ]


def test_chunking_preserves_a_long_documents_token_count(prepare, tmp_path, gpt2):
    from tokenizers import Tokenizer

    words = ["the", " quick", "'ll", "  ", "\n", "世界", " 42", "..."]
    text = "".join(random.Random(0).choices(words, k=400_000))
    (tmp_path / "config.json").write_text(json.dumps({**CONFIG, "vocab_size": 50257}))
    completed = prepare("a.txt", text.encode(), f"tokenizer={gpt2}")
    expected = len(Tokenizer.from_file(str(gpt2 / "tokenizer.json")).encode(text))
    assert re.findall(r"([\d,]+) targets", completed.stdout) == [f"{expected:,}"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", format_jsonl(["a"]) + b"{\n", "a.jsonl:2"),
        ("a.txt", "é".encode("utf-16"), "UTF-16"),
        ("a.txt", b"\n", "nothing to predict"),
    ],
)
def test_invalid_input_is_rejected(prepare, name, content, message):
    assert message in prepare(name, content, status=2).stderr


@pytest.fixture
def web_server(tmp_path):
    """Serves `tmp_path` on loopback, and records the requested paths."""
    requested_paths = []

    class Handler(SimpleHTTPRequestHandler):
        def __init__(self, *arguments):
            super().__init__(*arguments, directory=tmp_path)

        def log_request(self, *_):
            requested_paths.append(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}", requested_paths
        server.shutdown()


def test_a_run_on_remote_shards_resumes_without_consumed_shards(training_run, tmp_path, web_server):
    from runs import make_sentences, write_jsonl

    url, requested_paths = web_server
    for shard in range(20):
        write_jsonl(tmp_path / f"{shard}.jsonl", make_sentences(12, seed=shard))
    mixture = {"web": url + "/{0..19}.jsonl", "local": str(training_run.corpus)}
    arguments = [f"data.mixture={json.dumps(mixture)}", "data.weights={web: 3, local: 1}"]
    arguments += ["schedule={name: constant, warmup: 0}", "optimizer.lr=1e-3"]

    def list_downloads(cache, *extra_arguments):
        requested_paths.clear()
        training_run.train(
            *arguments, *extra_arguments, env={"TANDEM_CACHE": str(tmp_path / cache)}
        )
        return set(requested_paths) - {"/19.jsonl"}  # which contains the validation split

    all_downloads = list_downloads("a", "train.steps=30", f"output={tmp_path / 'uninterrupted'}")
    before = list_downloads("b", "train.steps=20")
    after = list_downloads("c", "train.steps=30")
    training_run.assert_same_run(tmp_path / "uninterrupted")
    assert 6 <= len(before) <= len(all_downloads) < 19
    assert len(before & after) <= 2

    list_downloads("a", "train.epochs=0.01", f"output={tmp_path / 'counted'}")
    assert len(all_downloads | set(requested_paths) | {"/19.jsonl"}) == 20
