"""Text generation throughput, compared with transformers and llama.cpp."""

import json
import os
import re
from collections.abc import Iterator

from bench.common.measurement import run_measured
from bench.common.table import REPEAT_COUNT, BenchmarkContext, Row, download_gpt2, format_number

PROMPT, NEW_TOKENS = "The history of the city begins with", 128


def measure_generation(context: BenchmarkContext) -> Iterator[Row]:
    gguf = context.directory / "gpt2.gguf"
    context.run_baseline("library_tasks", "write_gguf", path=gguf)
    for batch in (1, 16):
        command = ["generate", download_gpt2(), "--prompt", PROMPT, "--greedy", "--json", "--speed"]
        command += [f"--samples={batch}", f"--max-tokens={NEW_TOKENS}"]
        logs = (context.run_tandem(*command)[1] for _ in range(REPEAT_COUNT))
        tandem_rate = max(float(re.findall(r"([\d.]+) tokens/s", log)[-1]) for log in logs)
        baseline_rate = context.run_baseline(
            "torch_tasks",
            "measure_generation",
            source=download_gpt2(),
            prompt=PROMPT,
            batch=batch,
            tokens=NEW_TOKENS,
        )
        llama: list[object] = [
            context.baseline_environment / "bin/llama-batched-bench",
            "-m",
            gguf,
            "-c",
            16384,
        ]
        llama += ["-npp", 8, "-ntg", NEW_TOKENS, "-npl", batch, "--output-format", "jsonl"]
        output, _ = run_measured([*llama, "-t", len(os.sched_getaffinity(0))], 1)
        (line,) = (line for line in output.splitlines() if '"speed_tg"' in line)
        notes = f"llama.cpp {format_number(json.loads(line)['speed_tg'])}"
        yield Row(
            f"Generating with GPT-2, batch {batch}",
            tandem_rate,
            baseline_rate,
            "tokens/s",
            2,
            notes,
        )
