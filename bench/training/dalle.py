"""Times the training step and image generation of Tandem's DALL-E and dalle-pytorch's, in bf16.

The model has the full-size run's shape, except for its depth. Every caption has the full length, so
neither side has padding. Run it as `./run dalle`, on an otherwise idle machine.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from bench.baselines.dalle_model import build_model

CONFIG = {
    **{"model_type": "dalle", "vocab_size": 32356, "text_length": 256},
    **{"image_side": 32, "image_codes": 8192},
    **{"hidden_size": 1024, "num_attention_heads": 16, "head_dim": 64},
    **{"attention_cycle": "row column row row", "last_attention": "corner"},
}
CAPTION = "x" * 255


def time_tandem_step(
    program: str, directory: Path, batch: int, steps: int, recompute: bool
) -> float:
    output = directory / f"run-{recompute}"
    settings = [f"train={{steps: {steps + 1}, batch: {batch}, recompute: {json.dumps(recompute)}}}"]
    command = [program, "train", directory / "recipe.yaml", *settings, f"output={output}"]
    subprocess.run(list(map(str, command)), check=True, capture_output=True)
    lines = map(json.loads, (output / "metrics.jsonl").read_text().splitlines()[1:])
    return float(statistics.median(batch * 1280 / line["tokens_per_s"] for line in lines))


def time_baseline_step(config: dict[str, Any], batch: int, steps: int, reversible: bool) -> float:
    model = build_model(config, reversible=reversible)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    text, codes = torch.randint(1, 256, (batch, 256)), torch.randint(8192, (batch, 1024))
    seconds = []
    for _ in range(steps + 1):
        start = time.perf_counter()
        # The reversible backward pass computes the layers again, so it needs the autocast too.
        with torch.autocast("cpu", torch.bfloat16):
            model(text, codes, return_loss=True).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:])


def time_tandem_sampling(program: str, model: Path, batch: int) -> float:
    """Includes the program's start-up."""
    command = [program, "generate", model, "--prompt", CAPTION, "--samples", batch, "--json"]
    start = time.perf_counter()
    subprocess.run([*map(str, command), "--precision=bf16"], check=True, capture_output=True)
    return time.perf_counter() - start


def time_baseline_sampling(config: dict[str, Any], batch: int) -> float:
    """Runs the loop of `generate_images`, but with the KV cache, which that function drops.

    The last layer uses row attention, because dalle-pytorch's window attention has no KV cache.
    """
    model = (
        build_model(config | {"last_attention": "row"}, optimize_for_inference=True)
        .bfloat16()
        .eval()
    )
    text, codes = torch.randint(1, 256, (batch, 256)), torch.zeros(batch, 0, dtype=torch.long)
    cache: dict[str, Any] = {}
    start = time.perf_counter()
    with torch.no_grad():
        while codes.size(1) < 1024:
            best = model(text, codes, cache=cache)[:, -1, -8192:].float().topk(50)
            sampled = best.indices.gather(1, best.values.softmax(1).multinomial(1))
            codes = torch.cat([codes, sampled], dim=1)
    return time.perf_counter() - start


def print_comparison(label: str, tandem_seconds: float, baseline_seconds: float) -> None:
    print(
        f"  {label:28}tandem {tandem_seconds:.2f} s, baseline {baseline_seconds:.2f} s: "
        f"{baseline_seconds / tandem_seconds:.2f}x",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tandem", required=True, help="the path of tandem")
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--batch", type=int, default=1, help="batch size of a training step")
    parser.add_argument("--steps", type=int, default=2, help="timed steps, after one warm-up step")
    parser.add_argument("--pictures", type=int, default=4, help="batch size of image generation")
    args = parser.parse_args()
    os.environ.pop("LD_PRELOAD", None)  # tcmalloc is only for the baseline
    config = CONFIG | {"num_hidden_layers": args.layers}
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        records = (
            {"caption": CAPTION, "code": random.choices(range(8192), k=1024)} for _ in range(9)
        )
        (directory / "codes.jsonl").write_text("".join(json.dumps(r) + "\n" for r in records))
        (directory / "config.json").write_text(json.dumps(config))
        recipe = {
            "model": {"config": f"{directory}/config.json"},
            "tokenizer": "bytes",
            "data": {"train": f"{directory}/codes.jsonl", "holdout": 0},
            "train": {"precision": "bf16"},
            "log": {"every": 1},
        }
        (directory / "recipe.yaml").write_text(json.dumps(recipe))
        print(f"{args.layers} layers of 1,024")
        for recompute, label in [(True, "step, reversible"), (False, "step, keeping activations")]:
            tandem_seconds = time_tandem_step(
                args.tandem, directory, args.batch, args.steps, recompute
            )
            print_comparison(
                label, tandem_seconds, time_baseline_step(config, args.batch, args.steps, recompute)
            )
        tandem_seconds = time_tandem_sampling(
            args.tandem, directory / "run-True/model", args.pictures
        )
        print_comparison(
            f"{args.pictures} images", tandem_seconds, time_baseline_sampling(config, args.pictures)
        )


if __name__ == "__main__":
    main()
