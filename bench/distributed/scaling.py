"""Times Tandem on one core, Tandem on two one-core ranks, and PyTorch's DDP on the same two.

All use the same batch size, in bf16. Run it as `./run scaling`, on an otherwise idle machine.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from bench.common.measurement import (
    Measurement,
    RunConfig,
    run_baseline,
    time_baseline,
    time_tandem,
    write_inputs,
)
from bench.common.workloads import WORKLOADS

TOKENS_PER_STEP = 8192


def find_two_cores() -> list[int]:
    """Two CPUs that are not threads of one core."""
    cores = {
        Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text(): cpu
        for cpu in sorted(os.sched_getaffinity(0))
    }
    if len(cores) < 2:
        sys.exit("this benchmark needs two cores")
    return list(cores.values())[:2]


def print_measurement(name: str, measurement: Measurement) -> Measurement:
    peaks = " and ".join(f"{peak / 2**30:.2f}" for peak in measurement.peaks)
    print(f"  {name:34}{measurement.tokens_per_s:8,.0f} tokens/s  {peaks} GiB", flush=True)
    return measurement


def measure_scaling(program: str, config: RunConfig, modes: list[str]) -> None:
    cores = find_two_cores()
    os.environ |= {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}

    os.sched_setaffinity(0, cores[:1])
    rank_config = replace(config, batch=config.batch // 2)
    micro_batch_size = run_baseline("eager", rank_config, "--find-micro-batch")[0]["micro_batch"]
    one_rank = print_measurement("tandem, 1 rank", time_tandem(program, config, config.steps))

    os.sched_setaffinity(0, cores)
    config = replace(config, ranks=2)
    two_ranks = print_measurement("tandem, 2 ranks", time_tandem(program, config, config.steps))
    baselines = [
        print_measurement(
            f"DDP, {mode}, micro-batch {micro_batch_size}",
            time_baseline(mode, config, f"--micro-batch={micro_batch_size}"),
        )
        for mode in modes
    ]
    print(
        f"  scaling: {two_ranks.tokens_per_s / (2 * one_rank.tokens_per_s):.1%} of twice one rank"
    )
    fastest = max(baseline.tokens_per_s for baseline in baselines)
    print(f"  speed: {two_ranks.tokens_per_s / fastest:.2f}x the faster DDP")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tandem", required=True, help="the path of tandem")
    parser.add_argument("--workload", choices=["gpt2", "gpt2-tiny"], default="gpt2")
    parser.add_argument("--modes", nargs="+", default=["eager", "compile"])
    parser.add_argument("--steps", type=int, default=2, help="timed steps, after one warm-up step")
    args = parser.parse_args()
    # In another process, whose memory does not count towards the peaks of this one's children.
    has_gloo = (
        "import torch.distributed as d; exit(not (d.is_available() and d.is_gloo_available()))"
    )
    if subprocess.run([sys.executable, "-c", has_gloo]).returncode != 0:
        sys.exit("this PyTorch has no Gloo")

    workload = WORKLOADS[args.workload]
    batch = TOKENS_PER_STEP // workload.length
    print(f"{args.workload}, {batch} x {workload.length}, bf16; peak memory is per rank")
    with tempfile.TemporaryDirectory() as directory:
        config = RunConfig(
            Path(directory), "cpu", "bf16", batch, workload.length, args.steps, warmup_steps=1
        )
        write_inputs(config, workload, dropout=0.0, settings={})
        measure_scaling(args.tandem, config, args.modes)


if __name__ == "__main__":
    main()
