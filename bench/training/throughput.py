"""Training throughput on random tokens: the standard workloads, and untuned shapes."""

import os
import statistics
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

from bench.common.measurement import (
    Measurement,
    RunConfig,
    time_baseline,
    time_tandem,
    write_inputs,
)
from bench.common.table import BenchmarkContext, Row
from bench.common.workloads import WORKLOADS

STEPS = 3
AVX2 = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}


@dataclass
class Shape:
    batch: int
    length: int
    settings: dict[str, Any] = field(default_factory=dict)
    workload: str = "gpt2-tiny"
    precision: str = "bf16"
    environment: dict[str, str] = field(default_factory=dict)


UNTUNED = {
    "hidden size 365, vocabulary 9,001": Shape(
        7, 300, {"n_embd": 365, "n_head": 5, "vocab_size": 9001}
    ),
    "heads of 32, length 64": Shape(32, 64, {"n_head": 8}),
    "heads of 256": Shape(4, 512, {"n_embd": 512, "n_head": 2, "n_layer": 2}),
    "length 8,192": Shape(1, 8192, {"n_positions": 8192, "n_layer": 2}),
    "one sequence of 128": Shape(1, 128, {"n_layer": 4}, "gpt2"),
    "one thread": Shape(8, 256, environment={"OMP_NUM_THREADS": "1"}),
    "float32": Shape(8, 256, precision="fp32"),
    "float32 on AVX2": Shape(8, 256, precision="fp32", environment=AVX2),
}


def measure_shape(
    context: BenchmarkContext, shape: Shape, dropout: float
) -> tuple[RunConfig, Measurement, Measurement, Measurement]:
    """Returns the run's config and the measurements of Tandem, eager and compiled PyTorch."""
    workload = WORKLOADS[shape.workload]
    steps = STEPS if shape.workload != "gpt2-tiny" else 3 * STEPS
    config = RunConfig(context.directory, "cpu", shape.precision, shape.batch, shape.length, steps)
    write_inputs(config, workload, dropout, shape.settings)
    # PyTorch's cache would return kernels that were compiled for another instruction set.
    cache = {"TORCHINDUCTOR_CACHE_DIR": str(context.directory)} if shape.environment == AVX2 else {}
    with patch.dict(os.environ, shape.environment | cache):
        tandem_result = time_tandem(context.program, config, steps)
        return (
            config,
            tandem_result,
            time_baseline("eager", config),
            time_baseline("compile", config),
        )


def make_row(
    path: str, tandem_result: Measurement, eager: Measurement, compiled: Measurement
) -> Row:
    fastest = max(eager.tokens_per_s, compiled.tokens_per_s)
    mode = "eager" if fastest == eager.tokens_per_s else "compiled"
    return Row(path, tandem_result.tokens_per_s, fastest, "tokens/s", 1.5, f"baseline: {mode}")


def supports_int8(context: BenchmarkContext) -> bool:
    command = [context.program, "bench", "train.precision=int8", "--steps=1"]
    command += ["model.set={n_layer: 1, n_embd: 24}", "data.length=8"]
    return subprocess.run(command, capture_output=True, check=False).returncode == 0


def measure_workloads(context: BenchmarkContext) -> Iterator[Row]:
    rows, memory = [], []
    int8 = supports_int8(context)
    for name, workload in WORKLOADS.items():
        for dropout in workload.dropouts:
            shape = Shape(workload.cpu_batch, workload.length, workload=name)
            config, tandem_result, eager, compiled = measure_shape(context, shape, dropout)
            path = f"Training {name}, {config.batch} x {config.length:,}"
            row = make_row(
                path + (f", dropout {dropout}" if dropout else ""), tandem_result, eager, compiled
            )
            if int8:
                int8_result = time_tandem(
                    context.program, config, config.steps, "train.precision=int8"
                )
                row.notes += f"; int8: {int8_result.tokens_per_s / row.baseline_value:.2f}x"
            if name == "smollm2":
                row.target = 1.6
            else:
                rows.append(row)
            yield row
            if name == "gpt2" and dropout == 0:
                low_memory = time_tandem(
                    context.program, config, 1, "optimizer.bits=8", "train.recompute=true"
                )
                default_gib, low_memory_gib, baseline_gib = (
                    side.peaks[0] / 2**30 for side in (tandem_result, low_memory, eager)
                )
                memory.append(
                    Row("Peak memory, GPT-2 124M", default_gib, baseline_gib, "GiB", 1 / 0.75)
                )
                memory.append(
                    Row(
                        "With 8-bit moments and gradient checkpointing",
                        low_memory_gib,
                        baseline_gib,
                        "GiB",
                        2,
                    )
                )
    means = map(
        statistics.geometric_mean,
        ([r.tandem_value for r in rows], [r.baseline_value for r in rows]),
    )
    yield Row("Geometric mean, without smollm2", next(means), next(means), "tokens/s", 2)
    yield from memory


def measure_untuned_shapes(context: BenchmarkContext) -> Iterator[Row]:
    for name, shape in UNTUNED.items():
        yield make_row(f"Untuned: {name}", *measure_shape(context, shape, 0)[1:])
