"""Measures the training throughput and peak memory of Tandem and of the PyTorch baseline."""

import itertools
import json
import os
import random
import re
import statistics
import string
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.common.workloads import Workload

TCMALLOC = Path(sys.prefix) / "lib/libtcmalloc.so"


@dataclass
class Measurement:
    tokens_per_s: float
    peaks: list[float]  # peak memory of each rank, in bytes


@dataclass
class RunConfig:
    directory: Path
    device: str
    precision: str
    batch: int
    length: int
    steps: int
    targets: int = 0  # decoder tokens per sequence, for an encoder-decoder
    warmup_steps: int = 2
    ranks: int = 1


def read_resident_peaks(pid: int) -> dict[int, int]:
    """Returns the peak resident bytes of process `pid` and of each of its descendants."""
    peaks = {}
    with suppress(OSError):  # the process has exited
        for size in re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text()):
            peaks[pid] = int(size) * 1024
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            for child in children.read_text().split():
                peaks |= read_resident_peaks(int(child))
    return peaks


def run_measured(command: list[object], ranks: int, **env: str) -> tuple[str, list[float]]:
    """Returns a command's output, and the peak resident bytes of its `ranks` largest processes."""
    with tempfile.TemporaryFile("w+") as output:
        arguments = [str(word) for word in command]
        child = subprocess.Popen(arguments, stdout=output, stderr=output, env={**os.environ, **env})
        peaks: dict[int, int] = {}
        while (wait_result := os.wait4(child.pid, os.WNOHANG if ranks > 1 else 0))[0] == 0:
            peaks |= read_resident_peaks(child.pid)
            time.sleep(0.25)
        _, status, usage = wait_result
        output.seek(0)
        if status != 0:
            sys.exit(f"{' '.join(arguments)} failed:\n{output.read()}")
        # wait4 reports only the largest process's peak, but reports it exactly.
        others = sorted(peaks.values(), reverse=True)[1:ranks]
        return output.read(), [usage.ru_maxrss * 1024, *others]


def write_corpus(directory: Path, vocab_size: int, tokens: int) -> None:
    """Writes a tokenizer with `vocab_size` tokens, and one document of random sentences."""
    import tokenizers

    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    token_strings = (
        "Ġ" + "".join(letters)  # Ġ is the byte-level space
        for size in (1, 2, 3)
        for letters in itertools.product(string.ascii_letters, repeat=size)
    )
    words = list(itertools.islice(token_strings, vocab_size - len(alphabet) - 1))
    ids = {token: index for index, token in enumerate([*alphabet, *words, "<|endoftext|>"])}
    (directory / "vocab.json").write_text(json.dumps(ids))
    merges = "".join(f"{word[:-1]} {word[-1]}\n" for word in words)
    (directory / "merges.txt").write_text("#version: 0.2\n" + merges, encoding="utf-8")
    rng = random.Random(0)
    text = "".join("".join(rng.choices(words, k=3)) + "." for _ in range(tokens // 4))
    (directory / "corpus.txt").write_text(text.replace("Ġ", " "))


def write_inputs(
    config: RunConfig, workload: Workload, dropout: float, settings: dict[str, Any]
) -> None:
    rates = dict.fromkeys(workload.dropout_keys, dropout)
    model_config = {**workload.config, "use_cache": False, **rates, **settings}
    (config.directory / "config.json").write_text(json.dumps(model_config))
    vocab_size = model_config["vocab_size"] - workload.special_tokens
    write_corpus(
        config.directory,
        vocab_size,
        4 * (config.warmup_steps + config.steps) * config.batch * config.length,
    )


def time_tandem(program: str, config: RunConfig, steps: int, *options: str) -> Measurement:
    with tempfile.TemporaryDirectory(dir=config.directory) as output:
        recipe = {
            "model": {"config": str(config.directory / "config.json")},
            "data": {
                "train": str(config.directory / "corpus.txt"),
                "length": config.length,
                "holdout": 0,
            },
            "train": {
                "steps": config.warmup_steps + steps,
                "batch": config.batch,
                "device": config.device,
                "precision": config.precision,
            },
            "optimizer": {"lr": 1e-4},
            "schedule": {"name": "constant", "warmup": 0},
            "checkpoint": {"every": 0},
            "parallel": {"processes": config.ranks},
            "log": {"every": 1},
            "output": output,
        }
        (config.directory / "recipe.yaml").write_text(json.dumps(recipe))
        log, resident = run_measured(
            [program, "train", config.directory / "recipe.yaml", *options],
            config.ranks,
            TANDEM_CACHE=str(config.directory),
        )
        lines = list(map(json.loads, (Path(output) / "metrics.jsonl").read_text().splitlines()))
    # Tandem counts a decoder's tokens too; the table counts only the encoder's, on both sides.
    sequence_tokens = statistics.median_low(
        (current["tokens"] - previous["tokens"]) // config.batch
        for previous, current in itertools.pairwise(lines)
    )
    if sequence_tokens < config.length - 3:  # masked LM sequences end at a sentence boundary
        sys.exit(
            f"Tandem's sequences have {sequence_tokens} tokens, but PyTorch's have {config.length}"
        )
    config.targets = max(0, sequence_tokens - config.length)
    speed = statistics.median(line["tokens_per_s"] for line in lines[config.warmup_steps :])
    speed *= min(1, config.length / sequence_tokens)
    number, unit = re.findall(r"peak memory was ([\d.]+) (.)iB", log)[0]
    device_bytes = float(number) * {"M": 2**20, "G": 2**30}[unit]
    return Measurement(speed, [device_bytes] if config.device == "cuda" else resident)


def run_baseline(mode: str, config: RunConfig, *options: str) -> tuple[dict[str, Any], list[float]]:
    if config.device == "cpu" and not TCMALLOC.exists():
        print(
            f"{TCMALLOC} is missing, so PyTorch uses the slower default allocator", file=sys.stderr
        )
    command: list[object] = [sys.executable, "-m", "bench.baselines.torch_step"]
    command += [config.directory / "config.json", f"--mode={mode}", *options]
    command += [
        f"--{key.replace('_', '-')}={value}"
        for key, value in vars(config).items()
        if key != "directory"
    ]
    output, resident = run_measured(
        command, config.ranks, LD_PRELOAD=str(TCMALLOC) if TCMALLOC.exists() else ""
    )
    return json.loads(re.findall(r'\{"tokens_per_s".*', output)[-1]), resident


def time_baseline(mode: str, config: RunConfig, *options: str) -> Measurement:
    result, resident = run_baseline(mode, config, *options)
    peaks = [result["peak_bytes"]] if config.device == "cuda" else resident
    return Measurement(result["tokens_per_s"], peaks)
