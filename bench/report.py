"""Times every path and its fastest baseline, and prints the table of docs/performance/speed.md.

Run it as `./run table`, on an otherwise idle machine. It takes about an hour on two cores.
"""

import argparse
import os
import tempfile
from pathlib import Path

from bench.common.table import BenchmarkContext
from bench.inference import generation
from bench.training import end_to_end, latency, throughput

SECTIONS = {
    "training": throughput.measure_workloads,
    "untuned": throughput.measure_untuned_shapes,
    "fine-tuning": end_to_end.measure_fine_tuning,
    "loss": end_to_end.measure_time_to_loss,
    "preparing": latency.measure_preparation,
    "generation": generation.measure_generation,
    "launch": latency.measure_launch,
    "checkpoint": latency.measure_checkpoint_pause,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=SECTIONS, help="by default, all")
    parser.add_argument("--tandem", required=True, help="the path of tandem")
    parser.add_argument(
        "--peers", type=Path, required=True, help="the environment of bench/environment.yml"
    )
    args = parser.parse_args()

    print("| Path | Tandem | Baseline | Ratio | Target | Notes |\n|---|---|---|---|---|---|")
    for section in args.parts or SECTIONS:
        with tempfile.TemporaryDirectory() as directory:
            os.environ["TANDEM_CACHE"] = directory
            context = BenchmarkContext(args.tandem, args.peers, Path(directory))
            for row in SECTIONS[section](context):
                print(row, flush=True)


if __name__ == "__main__":
    main()
