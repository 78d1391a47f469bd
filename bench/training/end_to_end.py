"""End-to-end runs on real text: fine-tuning, and pretraining to a target loss."""

import itertools
import json
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from bench.common.table import BenchmarkContext, Row, format_number, read_jsonl, write_jsonl

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FAST = Path(__file__).parents[2] / "recipes/fast.yaml"
SEEDS = (0, 1, 2)

# As large as fast.yaml's model. docs/performance/speed.md explains the hyperparameters.
BASELINE = {
    "model": {"model_type": "gpt2", "n_layer": 4, "n_embd": 256, "n_head": 4, "n_positions": 256}
    | {"embd_pdrop": 0, "attn_pdrop": 0, "resid_pdrop": 0}
    | {"activation_function": "gelu_pytorch_tanh"},
    "data": {"length": 256},
    "train": {"tokens": 1_000_000, "batch": 8},
    "optimizer": {"name": "adamw", "lr": 1e-3, "beta2": 0.95, "weight_decay": 0.1},
    "schedule": {"name": "warmup_stable_decay", "warmup": 25, "decay_share": 0.4},
}


def measure_fine_tuning(context: BenchmarkContext) -> Iterator[Row]:
    stories = (text.split("\n", 1) for text in context.read_corpus("reuters") if len(text) < 3000)
    records = [
        {
            "messages": [
                {"role": "user", "content": f"Write the story: {title.strip()}"},
                {"role": "assistant", "content": " ".join(body.split())},
            ]
        }
        for title, body in stories
        if body.strip()
    ]
    chats = write_jsonl(context.directory / "chats.jsonl", records[:48])
    for rank in (0, 16):
        recipe = context.write_recipe(
            model={"from": CHAT_MODEL},
            data={"train": chats, "objective": "chat", "length": 1024, "holdout": 0},
            train={"epochs": 1, "batch": 2},
            **({"lora": {"rank": rank}} if rank else {}),
        )
        context.run_tandem("train", recipe)
        lines = read_jsonl(recipe.with_suffix("") / "metrics.jsonl")
        tokens = [
            current["tokens"] - previous["tokens"]
            for previous, current in itertools.pairwise(lines)
        ]
        seconds = sum(n / line["tokens_per_s"] for n, line in zip(tokens, lines[1:], strict=True))
        baseline_rates = {
            batching: context.run_baseline(
                "torch_tasks",
                "measure_fine_tuning",
                source=CHAT_MODEL,
                chats=chats,
                rank=rank,
                batching=batching,
            )
            for batching in ("unbatched", "flattened", "grouped")
        }
        best = max(baseline_rates, key=baseline_rates.__getitem__)
        path = "Fine-tuning SmolLM2-135M on news" + (", LoRA" if rank else "")
        yield Row(
            path, sum(tokens) / seconds, baseline_rates[best], "tokens/s", 2.5, f"baseline: {best}"
        )


class TimeToLossBenchmark:
    """One corpus, tokenizer and validation set for Tandem and the baseline."""

    def __init__(self, context: BenchmarkContext) -> None:
        self.context = context
        records = [{"text": text} for text in context.read_prose()]
        self.validation = write_jsonl(context.directory / "validation.jsonl", records[:150])
        self.corpus = write_jsonl(context.directory / "train.jsonl", records[150:])
        self.tokenizer = context.directory / "tokenizer"
        context.run_tandem("train-tokenizer", self.tokenizer, self.corpus, "--size=8192")
        self.options = [f"data.train={self.corpus}", f"tokenizer={self.tokenizer}"]
        self.options += ["data.holdout=0", "sample.tokens=0"]
        context.run_tandem("prepare", FAST, *self.options, "--all")
        self.run_count = 0

    def allocate_output_directory(self) -> Path:
        self.run_count += 1
        return self.context.directory / f"model-{self.run_count}"

    def evaluate_loss(self, model: Path) -> float:
        command = ["eval", model, "--data", self.validation, "data.length=256", "--json"]
        _, output = self.context.run_tandem(*command, "--tokenizer", self.tokenizer)
        (result,) = json.loads(output.splitlines()[-1]).values()
        return float(result["loss"])

    def train_tandem(self, *options: str) -> tuple[float, float]:
        output = self.allocate_output_directory()
        seconds, _ = self.context.run_tandem(
            "train", FAST, *self.options, *options, f"output={output}"
        )
        return seconds, self.evaluate_loss(output / "model")

    def train_baseline(self, recipe: dict[str, Any], seed: int) -> tuple[float, float]:
        output = self.allocate_output_directory()
        paths = {"corpus": self.corpus, "tokenizer": self.tokenizer, "output": output}
        seconds = self.context.run_baseline(
            "torch_tasks", "time_pretraining", recipe=recipe, seed=seed, **paths
        )
        return seconds, self.evaluate_loss(output)


def compute_medians(runs: list[tuple[float, float]]) -> tuple[float, float]:
    return statistics.median(run[0] for run in runs), statistics.median(run[1] for run in runs)


def measure_time_to_loss(context: BenchmarkContext) -> Iterator[Row]:
    benchmark = TimeToLossBenchmark(context)
    baseline_seconds, target_loss = compute_medians(
        [benchmark.train_baseline(BASELINE, seed) for seed in SEEDS]
    )

    # The schedule depends on the run's length, so each length needs a separate run.
    tokens = 250_000
    while True:
        length = f"train.tokens={tokens}"
        tandem_seconds, loss = compute_medians(
            [benchmark.train_tandem(length, f"train.seed={seed}") for seed in SEEDS]
        )
        if loss <= target_loss:
            break
        tokens = round(1.1 * tokens)

    recipe = yaml.safe_load(FAST.read_text())
    recipe["model"], recipe["train"]["tokens"] = recipe["model"]["set"], tokens
    seconds, same_recipe_loss = benchmark.train_baseline(recipe, SEEDS[0])
    notes = f"{loss:.3f} in {tokens:,} tokens; PyTorch on Tandem's recipe: "
    notes += f"{format_number(seconds)} s to {same_recipe_loss:.3f}"
    megabytes = benchmark.corpus.stat().st_size / 1e6
    yield Row(
        f"Time to loss {target_loss:.3f}, on {megabytes:.0f} MB",
        tandem_seconds,
        baseline_seconds,
        "s",
        4,
        notes,
    )
