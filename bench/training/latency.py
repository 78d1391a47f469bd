"""Latency of tokenization, of the first step and of checkpoints."""

import os
import statistics
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from bench.common.table import (
    REPEAT_COUNT,
    BenchmarkContext,
    Row,
    download_gpt2,
    format_number,
    read_jsonl,
    write_jsonl,
)


def measure_preparation(context: BenchmarkContext) -> Iterator[Row]:
    corpus = write_jsonl(
        context.directory / "prose.jsonl", [{"text": text} for text in context.read_prose()]
    )
    megabytes = corpus.stat().st_size / 1e6
    recipe = context.write_recipe(model={"from": download_gpt2()}, data={"train": corpus})
    times = []
    for attempt in range(REPEAT_COUNT):
        os.environ["TANDEM_CACHE"] = str(context.directory / f"cache-{attempt}")
        times.append(context.run_tandem("prepare", recipe, "--all")[0])
    seconds = context.run_baseline(
        "library_tasks",
        "time_tokenizers",
        source=download_gpt2(),
        corpus=corpus,
        repeat_count=REPEAT_COUNT,
    )
    rates = {name: megabytes / elapsed for name, elapsed in seconds.items()}
    start_up = min(context.run_tandem("--version")[0] for _ in range(REPEAT_COUNT))
    rates["Tandem without its start-up"] = megabytes / (min(times) - start_up)
    notes = ", ".join(f"{name} {format_number(rate)}" for name, rate in rates.items())
    baseline_rate = max(rates["tiktoken"], rates["tokenizers"])
    yield Row(
        f"Preparing {megabytes:.0f} MB", megabytes / min(times), baseline_rate, "MB/s", 5, notes
    )


def prepare_short_run(context: BenchmarkContext, steps: int, checkpoint_every: int) -> Path:
    corpus = write_jsonl(
        context.directory / "text.jsonl", [{"text": t} for t in context.read_prose()[:200]]
    )
    recipe = context.write_recipe(
        model={"from": download_gpt2(), "dropout": 0},
        data={"train": corpus, "length": 256, "holdout": 0},
        train={"steps": steps, "batch": 1},
        checkpoint={"every": checkpoint_every},
    )
    context.run_tandem("prepare", recipe, "--all")
    return recipe


def time_first_step(program: str, recipe: Path) -> float:
    metrics = recipe.with_suffix("") / "metrics.jsonl"
    start = time.perf_counter()
    with subprocess.Popen([program, "train", recipe], stderr=subprocess.DEVNULL) as child:
        while not (metrics.exists() and metrics.stat().st_size):
            if child.poll() is not None:
                raise RuntimeError(f"tandem train {recipe} completed no step")
            time.sleep(0.005)
        child.kill()
        return time.perf_counter() - start


def measure_launch(context: BenchmarkContext) -> Iterator[Row]:
    tandem_seconds = min(
        time_first_step(context.program, prepare_short_run(context, 9, 0))
        for _ in range(REPEAT_COUNT)
    )
    source = download_gpt2()
    baseline_seconds = min(
        context.run_baseline(
            "torch_tasks", "time_first_step", source=source, launch_time=time.time()
        )
        for _ in range(REPEAT_COUNT)
    )
    yield Row(
        "Launch to the first step of GPT-2, 1 x 256", tandem_seconds, baseline_seconds, "s", 4
    )


def measure_checkpoint_pause(context: BenchmarkContext) -> Iterator[Row]:
    every, save_count = 8, 5
    recipe = prepare_short_run(context, every * (save_count + 1), every)
    context.run_tandem("train", recipe)
    lines = read_jsonl(recipe.with_suffix("") / "timing.jsonl")
    seconds = [sum(line.values()) - line["step"] for line in lines]
    # Writing in the background also slows the concurrent steps.
    overhead = sum(seconds[every:]) - save_count * every * statistics.median(seconds[1:every])
    pauses = [line["checkpoint"] for line in lines[every::every]]
    baseline_seconds = context.run_baseline(
        "torch_tasks",
        "time_save",
        source=download_gpt2(),
        directory=context.directory,
        repeat_count=save_count,
    )
    notes = f"the first: {format_number(pauses[0])} s; "
    notes += f"with slowed steps, {format_number(overhead / save_count)} s each"
    yield Row(
        "Pause for a checkpoint of GPT-2",
        statistics.median(pauses),
        baseline_seconds,
        "s",
        5,
        notes,
    )
