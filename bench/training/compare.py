"""Runs `tandem train` and PyTorch sequentially on the same workload, and prints a table.

Both train the same config.json on full sequences of random tokens with no document boundaries. Run
it as `./run compare`, on an otherwise idle machine.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from bench.common.measurement import RunConfig, time_baseline, time_tandem, write_inputs
from bench.common.workloads import WORKLOADS


def compare_workload(args: argparse.Namespace, name: str, dropout: float, directory: Path) -> None:
    workload = WORKLOADS[name]
    on_gpu = args.device == "cuda"
    batch = args.batch or (workload.gpu_batch if on_gpu else workload.cpu_batch)
    steps = args.steps or (20 if on_gpu else 5)
    config = RunConfig(
        directory, args.device, args.precision, batch, args.length or workload.length, steps
    )
    write_inputs(config, workload, dropout, args.set)

    result = time_tandem(args.tandem, config, steps)
    baselines = {mode: time_baseline(mode, config) for mode in args.modes}
    print(f"\n{name}, {batch} x {config.length}, {args.precision}, dropout {dropout}")
    for label, measurement in {"tandem": result, **baselines}.items():
        print(
            f"  {label:8}{measurement.tokens_per_s:10,.0f} tokens/s"
            f"{measurement.peaks[0] / 2**30:8.2f} GiB"
        )
    fastest = max(baseline.tokens_per_s for baseline in baselines.values())
    print(f"  speed: {result.tokens_per_s / fastest:.2f}x the faster of {' and '.join(baselines)}")
    if "eager" in baselines:
        print(f"  peak memory: {result.peaks[0] / baselines['eager'].peaks[0]:.2f}x eager's")
    if not on_gpu:
        staged = time_tandem(args.tandem, config, 1, "checkpoint.every=1")
        print(f"  staging a checkpoint adds {(staged.peaks[0] - result.peaks[0]) / 2**30:.2f} GiB")
    sys.stdout.flush()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tandem", required=True, help="the path of tandem")
    parser.add_argument("--workload", choices=WORKLOADS, nargs="+", default=["gpt2"])
    parser.add_argument(
        "--set", type=json.loads, default={}, help="config.json's settings, as JSON"
    )
    parser.add_argument("--dropout", type=float, nargs="+")
    parser.add_argument("--modes", nargs="+", default=["eager", "compile"])
    parser.add_argument("--precision", choices=["bf16", "fp32"], default="bf16")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    for name in ("--batch", "--length", "--steps"):
        parser.add_argument(name, type=int)
    args = parser.parse_args()
    for name in args.workload:
        for dropout in args.dropout or WORKLOADS[name].dropouts:
            with tempfile.TemporaryDirectory() as directory:
                compare_workload(args, name, dropout, Path(directory))


if __name__ == "__main__":
    main()
