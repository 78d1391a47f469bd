"""Input above each limit of docs/reference/limits.md is rejected, and memory use is bounded."""

import json
import resource
import struct
import subprocess
import time
import zlib

import pytest
import zstandard
from program import BIN, measure_peak_memory
from runs import make_sentences

GIB = 1 << 30


def limit_memory():
    resource.setrlimit(resource.RLIMIT_DATA, (GIB, GIB))


def write_input(directory, name, content):
    """An int `content` writes that many zeros; a (prefix, unit) pair, 4 GiB of repeats in zstd."""
    with (directory / name).open("wb") as file:
        if isinstance(content, int):
            file.truncate(content)
        elif isinstance(content, tuple):
            prefix, unit = content
            block = zstandard.compress(unit * ((1 << 24) // len(unit)))
            file.write(zstandard.compress(prefix) + block * 256)
        else:
            file.write(content.encode() if isinstance(content, str) else content)


def make_tfrecord_header(size):
    from tfrecord import TFRecordWriter

    return struct.pack("<Q", size) + TFRecordWriter.masked_crc(struct.pack("<Q", size))


def make_png_header(side):
    def make_chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = make_chunk(b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0))
    return (
        b"\x89PNG\r\n\x1a\n"
        + header
        + make_chunk(b"IDAT" + zlib.compress(b""))
        + make_chunk(b"IEND")
    )


ALIASES = "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(30))
CONFIG, RECIPE = "config.json", "recipe.yaml"
WEIGHTS = "model.from=w.bin model.config=config.json tokenizer=bytes"
BPE = {"model": {"type": "BPE", "vocab": {"a": 0}, "merges": []}}
BPE |= {
    "pre_tokenizer": {"type": "ByteLevel"},
    "added_tokens": [{"id": 1, "content": "<|endoftext|>"}],
}
# A file name, its content, the arguments or recipe that read it, and the expected message.
LIMIT_CASES = {
    "recipe": (RECIPE, 8 * GIB, "", "over 16.0 MiB"),
    "recipe's nesting": (RECIPE, "a: " + "[" * 16_000_000, "", "nests deeper"),
    "recipe's block nesting": (RECIPE, "- " * 8_000_000, "", "nests deeper"),
    "recipe's aliases": (RECIPE, f"a0: &a0 x\n{ALIASES}", "", "unknown option a0"),
    "task": ("t.yaml", 8 * GIB, "eval.tasks=t.yaml", "over 1.0 MiB"),
    "template": (
        "t.yaml",
        json.dumps({"type": "completion", "data": "corpus.jsonl", "target": "x"})[:-1]
        + ', "context": "{{ '
        + "(" * 400_000
        + ' }}"}',
        "eval.tasks=t.yaml",
        "over 4,096",
    ),
    "config": (CONFIG, 8 * GIB, "", "over 256.0 MiB"),
    "config's nesting": (CONFIG, "[" * 10_000_000, "", "deeper than 64"),
    "layers": (CONFIG, '{"model_type": "gpt2", "n_layer": 4097}', "tokenizer=bytes", "is 4096"),
    "size": (CONFIG, '{"model_type": "gpt2", "n_embd": 16777217}', "tokenizer=bytes", "16,777,216"),
    "tokenizer": ("t.json", 8 * GIB, "tokenizer=t.json", "over 256.0 MiB"),
    "tokenizer's nesting": ("t.json", "[" * 10**6 + "]" * 10**6, "tokenizer=t.json", "too deep"),
    "token id": (
        "t.json",
        json.dumps(BPE).replace("0", "16777216"),
        "tokenizer=t.json",
        "16777215",
    ),
    "record": ("c.jsonl", (b'{"text": "', b"a "), "data.train=c.jsonl", "over 256.0 MiB"),
    "word": ("c.txt", (b"", b"a"), "data.train=c.txt tokenizer=bpe.json", "over 16.0 MiB"),
    "tfrecord": (
        "c.tfrecord",
        make_tfrecord_header(1 << 40),
        "data.train=c.tfrecord",
        "over 256.0 MiB",
    ),
    "index": ("c.index", (b"", b"a\n"), "data.train=c.index", "over 256.0 MiB"),
    "braces": ("c.txt", "", "data.train=c{0..999}{0..1000}", "more than 1,000,000"),
    "safetensors": (
        "w.safetensors",
        struct.pack("<Q", 8 * GIB) + b"{",
        WEIGHTS.replace("w.bin", "w.safetensors"),
        "limit of 100,000,000",
    ),
    "pickle": ("w.bin", b"\x80\x02N" + b"\x85" * 50_000_000, WEIGHTS, "4,000,000 instructions"),
    "pickle's nesting": ("w.bin", b"\x80\x02" + b"(" * 10**6, WEIGHTS, "deeper than 64"),
    "pixels": (
        "p.png",
        make_png_header(100_000),
        "{model: {config: '', set: {model_type: vqgan, resolution: 8, ch: 32, ch_mult: '[1]'}},"
        " data: {train: ., length: auto}}",
        "pixels",
    ),
}


@pytest.mark.parametrize("limit", LIMIT_CASES)
def test_a_limit_is_enforced_in_a_gibibyte(training_run, limit):
    name, content, argument, message = LIMIT_CASES[limit]
    write_input(training_run.directory, name, content)
    if argument.startswith("{"):
        training_run.recipe.write_text(argument[:-1] + ", output: run}")
    write_input(training_run.directory, "bpe.json", json.dumps(BPE))
    arguments = [] if argument.startswith("{") else argument.split()
    completed = training_run.train(
        *arguments, "train.threads=2", cwd=training_run.directory, preexec_fn=limit_memory, status=2
    )
    assert message in completed.stderr
    assert len(completed.stderr) < 2000


def write_corpus(path, megabytes, separator):
    block = separator.join(" ".join(make_sentences(40, seed)) for seed in range(1000)) + separator
    with path.open("w") as file:
        for _ in range(megabytes * 10**6 // len(block)):
            file.write(block)
    return path


@pytest.mark.soak
@pytest.mark.parametrize("separator", ["\n", " "], ids=["documents", "one line"])
def test_prepare_memory_is_independent_of_corpus_size(training_run, gpt2, separator):
    peaks = []
    for megabytes in (100, 1000):
        data = write_corpus(training_run.directory / "corpus.txt", megabytes, separator)
        arguments = [f"model.config={gpt2}", f'data={{train: {data}, separator: "\\n"}}']
        start_time, cache = time.monotonic(), {"TANDEM_CACHE": str(training_run.directory)}
        peaks.append(measure_peak_memory("prepare", training_run.recipe, *arguments, env=cache))
        print(f"{megabytes} MB: {time.monotonic() - start_time:.1f} s, {peaks[-1] >> 20} MiB")
    assert peaks[1] < 1.1 * peaks[0]


@pytest.mark.soak
def test_a_run_of_ten_thousand_steps_leaks_no_memory_or_files(training_run):
    settings = ["train.steps=10000", "checkpoint.every=100", "log.every=10", "sample.tokens=8"]
    sizes = {}
    with subprocess.Popen(
        [BIN / "tandem", "train", training_run.recipe, *settings], stderr=subprocess.PIPE, text=True
    ) as process:
        for line in process.stderr:
            if line.startswith(("step 1050/", "step 9950/")):
                with open(f"/proc/{process.pid}/status") as file:
                    status = dict(entry.split(":") for entry in file)
                sizes[line.split()[1]] = (int(status["VmHWM"].split()[0]), int(status["FDSize"]))
    print(sizes)
    (early, early_files), (late, late_files) = sizes.values()
    assert process.returncode == 0
    assert late < 1.02 * early and late_files == early_files
