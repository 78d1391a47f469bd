"""Times `tandem eval` and lm-eval at its best batch size, and compares their results.

Tandem's time covers the entire command. lm-eval's excludes imports and model and dataset loading.
"""

import argparse
import json
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

from lm_eval.models.huggingface import HFLM

from bench.baselines import harness


def time_tandem(args: argparse.Namespace, request: str) -> tuple[float, list[Any]]:
    with tempfile.TemporaryDirectory() as directory:
        records = Path(directory) / "records.jsonl"
        command = [args.tandem, "eval", args.model, "--task", request, "--records", str(records)]
        command += ["--limit", str(args.limit), "--precision", args.precision, "--device", "cpu"]
        start = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        seconds = time.perf_counter() - start
        return seconds, [json.loads(x)["log_likelihoods"] for x in records.read_text().splitlines()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="+", metavar="NAME=FILE")
    parser.add_argument("--tandem", required=True)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--precision", choices=["bf16", "fp32"], default="bf16")
    parser.add_argument("--limit", type=int, default=200)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8, 32])
    args = parser.parse_args()

    dtype = "bfloat16" if args.precision == "bf16" else "float32"
    model = HFLM(args.model, device="cpu", dtype=dtype)
    print(
        "| Task | Tandem, s | lm-eval, s | Best lm-eval batch size | Ratio | Largest difference |"
    )
    for request in args.tasks:
        name, file = request.split("=", 1)
        records = harness.read_records(Path(file))[: args.limit]
        harness.evaluate(model, harness.make_task(name, records[:4]))  # warms up
        times = {}
        for batch in args.batches:
            model.batch_size_per_gpu = batch
            task = harness.make_task(name, records)
            start = time.perf_counter()
            _, baseline_results = harness.evaluate(model, task)
            times[batch] = time.perf_counter() - start
        seconds, tandem_results = time_tandem(args, request)
        max_difference = max(
            abs(tandem_value - baseline_value)
            for record, choices in zip(tandem_results, baseline_results, strict=True)
            for tandem_value, (baseline_value, _) in zip(record, choices, strict=True)
        )
        best = min(times, key=times.__getitem__)
        print(
            f"| {name} | {seconds:.1f} | {times[best]:.1f} | {best} "
            f"| {times[best] / seconds:.2f}x | {max_difference:.1e} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
