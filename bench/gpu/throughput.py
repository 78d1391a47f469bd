"""Times `tandem train` and compiled PyTorch on one GPU, and summarizes Tandem's kernel trace.

Both sides use bf16 GEMMs, float32 master weights, gradient clipping and AdamW. Run it as `python -m
bench.gpu.throughput`.
"""

import argparse
import collections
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
from pathlib import Path

from tokenizers.pre_tokenizers import ByteLevel

from bench.gpu.workloads import WORKLOADS, Workload

WARMUP_STEPS, TIMED_STEPS, TRACED_STEPS = 3, 7, 3
TIMEOUT_SECONDS = 90


def write_corpus(directory: Path, workload: Workload) -> Path:
    """Writes a BPE vocabulary of 29,000 one-token words, and random sentences of them."""
    token_strings = (
        "Ġ" + "".join(letters)
        for size in (1, 2, 3)
        for letters in itertools.product(string.ascii_letters, repeat=size)
    )
    words = list(itertools.islice(token_strings, 29000))
    tokens = [*sorted(ByteLevel.alphabet()), *words, "<|endoftext|>"]
    (directory / "vocab.json").write_text(
        json.dumps({token: index for index, token in enumerate(tokens)})
    )
    (directory / "merges.txt").write_text(
        "#version: 0.2\n" + "".join(f"{word[:-1]} {word[-1]}\n" for word in words)
    )
    rng = random.Random(0)
    remaining = 8 * workload.batch_size * workload.sequence_length
    with (directory / "corpus.jsonl").open("w") as corpus:
        while remaining > 0:
            length = rng.randint(30, 1500) if workload.packed_documents else remaining
            text = "".join("".join(rng.choices(words, k=3)) + "." for _ in range(length // 4))
            print(json.dumps({"text": text.replace("Ġ", " ")}), file=corpus)
            remaining -= length
    return directory / "corpus.jsonl"


def print_trace(path: Path, step_seconds: float, row_count: int) -> None:
    """Prints kernel time per step over the end of the trace."""
    rows = [line.split("\t") for line in path.read_text().split("\n")[:-1]]
    launches = [(int(start), int(end), name) for start, end, name in rows]
    window_start = max(end for _, end, _ in launches) - TRACED_STEPS * step_seconds * 1e9
    milliseconds: dict[str, float] = collections.defaultdict(float)
    counts: collections.Counter[str] = collections.Counter()
    for start, end, name in launches:
        if start >= window_start:
            milliseconds[name] += (end - start) / TRACED_STEPS / 1e6
            counts[name] += 1
    busy, launch_count = sum(milliseconds.values()), counts.total() // TRACED_STEPS
    print(f"  step {step_seconds * 1e3:.1f} ms, kernels {busy:.1f} ms, {launch_count} launches")
    names = sorted(milliseconds, key=lambda name: -milliseconds[name])[:row_count]
    labels = subprocess.check_output(["c++filt", "--no-params", *names], text=True).splitlines()
    for name, label in zip(names, labels, strict=True):
        label = re.sub(r"(\w+|\(anonymous namespace\))::", "", label)
        print(f"  {milliseconds[name]:7.2f} ms {counts[name] // TRACED_STEPS:4}x {label[:90]}")


def time_tandem(args: argparse.Namespace, name: str, directory: Path) -> float:
    """Returns the tokens of the sequences per second, which for T5 are the encoder's."""
    workload = WORKLOADS[name]
    batch_size = workload.batch_size * workload.accumulation_steps
    (directory / "config.json").write_text(json.dumps(workload.config))
    recipe = {
        "model": {"config": str(directory / "config.json")},
        "lora": {"rank": workload.lora_rank},
        "data": {
            "train": str(write_corpus(directory, workload)),
            "length": workload.sequence_length,
            "holdout": 0,
        },
        "train": {
            "steps": 100000,
            "batch": batch_size,
            "micro_batch": workload.batch_size,
            "device": "cuda",
            "precision": "bf16",
        },
        "optimizer": {"lr": 1e-4},
        "schedule": {"name": "constant", "warmup": 0},
        "checkpoint": {"every": 0},
        "log": {"every": 1},
        "output": str(directory / "run"),
    }
    (directory / "recipe.yaml").write_text(json.dumps(recipe))
    environment = {**os.environ, "TANDEM_CACHE": str(directory)}
    if args.trace:
        environment |= {
            "CUDA_INJECTION64_PATH": args.trace,
            "KERNEL_TRACE": str(directory / "trace.tsv"),
        }
    metrics_path, start = directory / "run/metrics.jsonl", time.monotonic()
    lines: list[str] = []
    with (directory / "log").open("w") as log:
        command = [args.tandem, "train", directory / "recipe.yaml", *args.set]
        process = subprocess.Popen(command, stdout=log, stderr=log, env=environment)
    while (
        process.poll() is None
        and len(lines) < WARMUP_STEPS + TIMED_STEPS
        and time.monotonic() - start < TIMEOUT_SECONDS
    ):
        time.sleep(0.2)
        lines = metrics_path.read_text().split("\n")[:-1] if metrics_path.exists() else []
    memory = subprocess.getoutput("nvidia-smi --query-gpu=memory.used --format=csv,noheader")
    process.kill()
    process.wait()
    log_text = (directory / "log").read_text()
    if len(lines) <= WARMUP_STEPS:
        print(f"{name}: FAILED\n{log_text[-700:]}")
        return float("nan")
    metrics = [json.loads(line) for line in lines]
    step_seconds = statistics.median(
        (current["tokens"] - previous["tokens"]) / current["tokens_per_s"]
        for previous, current in itertools.pairwise(metrics[WARMUP_STEPS - 1 :])
    )
    rate: float = batch_size * workload.sequence_length / step_seconds
    planned = re.findall(r"[\d.]+ [GM]iB", log_text)[:1]
    print(f"{name}: {rate:,.0f} tokens/s, {memory} used, {''.join(planned)} planned")
    print("".join(re.findall(r".*(?:kernel check|reference implementation).*\n", log_text)), end="")
    if args.trace:
        print_trace(directory / "trace.tsv", step_seconds, args.trace_rows)
    return rate


def time_baselines(names: list[str]) -> dict[str, str]:
    """Returns each workload's tokens per second, or an empty string if it failed."""
    with tempfile.NamedTemporaryFile() as lock:
        command = [sys.executable, "-m", "bench.baselines.torch_gpu"]
        processes = {
            name: subprocess.Popen([*command, name, lock.name], stdout=subprocess.PIPE, text=True)
            for name in names
        }
        return {name: process.communicate()[0] for name, process in processes.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--tandem", required=True, help="the path of tandem")
    parser.add_argument(
        "--baseline",
        action="store_true",
        help="also time PyTorch; all of the workloads must fit on the GPU together",
    )
    parser.add_argument("--trace", help="the path of libkernel_trace.so")
    parser.add_argument("--trace-rows", type=int, default=20, help="the number of kernels to list")
    parser.add_argument("--set", nargs="+", default=[], help="recipe overrides")
    args = parser.parse_args()
    rates = {}
    for name in args.workloads:
        with tempfile.TemporaryDirectory() as directory:
            rates[name] = time_tandem(args, name, Path(directory))
    for name, output in time_baselines(args.workloads if args.baseline else []).items():
        baseline = float(output or "nan")
        print(
            f"{name}: compiled PyTorch {baseline:,.0f} tokens/s, ratio {rates[name] / baseline:.2f}"
        )


if __name__ == "__main__":
    main()
