"""Code that the sections of the report share: table rows, process launching and real text."""

import json
import random
import re
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

from bench.common.measurement import TCMALLOC, run_measured

REPEAT_COUNT = 3


def download_gpt2() -> str:
    """Returns GPT-2's local directory, so that no timing includes a hub request."""
    files = ["*.json", "merges.txt", "model.safetensors"]
    return str(snapshot_download("openai-community/gpt2", allow_patterns=files))


def format_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


@dataclass
class Row:
    path: str
    tandem_value: float
    baseline_value: float
    unit: str  # higher is better if it ends in /s, otherwise lower
    target: float
    notes: str = ""

    @property
    def ratio(self) -> float:
        return (
            self.tandem_value / self.baseline_value
            if self.unit.endswith("/s")
            else self.baseline_value / self.tandem_value
        )

    def __str__(self) -> str:
        cells = [
            self.path,
            f"{format_number(self.tandem_value)} {self.unit}",
            format_number(self.baseline_value),
        ]
        verdict = f"{self.target:.3g}x" + (", **missed**" if self.ratio < self.target else "")
        return f"| {' | '.join([*cells, f'{self.ratio:.2f}x', verdict, self.notes])} |"


def read_jsonl(path: Path) -> list[Any]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def write_jsonl(path: Path, records: list[Any]) -> Path:
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


@dataclass
class BenchmarkContext:
    program: str
    baseline_environment: Path
    directory: Path

    def run_tandem(self, *arguments: object) -> tuple[float, str]:
        """Returns the command's wall time in seconds, and its output."""
        start = time.perf_counter()
        output, _ = run_measured([self.program, *arguments], 1)
        return time.perf_counter() - start, output

    def write_recipe(self, **sections: Any) -> Path:
        """Writes a recipe whose output directory is the file's path without its suffix."""
        output = self.directory / f"run-{len(list(self.directory.glob('run-*.yaml')))}"
        recipe = {"log": {"every": 1}, "checkpoint": {"every": 0}, "output": output} | sections
        output.with_suffix(".yaml").write_text(json.dumps(recipe, default=str))
        return output.with_suffix(".yaml")

    def run_baseline(self, module_name: str, function_name: str, **arguments: Any) -> Any:
        """Calls `function_name` of bench.baselines.`module_name` in a subprocess."""
        uses_torch = module_name == "torch_tasks"
        python = sys.executable if uses_torch else self.baseline_environment / "bin/python"
        command = [python, "-m", f"bench.baselines.{module_name}", function_name]
        output, _ = run_measured(
            [*command, json.dumps(arguments, default=str)],
            1,
            LD_PRELOAD=str(TCMALLOC) if uses_torch else "",
        )
        return json.loads(re.findall(r"^result (.*)", output, re.MULTILINE)[-1])

    def read_corpus(self, name: str) -> list[str]:
        """Returns the text of each file of the NLTK corpus `name`."""
        files = sorted((self.baseline_environment / "lib/nltk_data/corpora" / name).rglob("*"))
        selected_files = (file for file in files if re.fullmatch(r"\d+|.*[-_].*\.txt", file.name))
        return [file.read_text(encoding="latin-1") for file in selected_files]

    def read_prose(self) -> list[str]:
        """Returns books, reviews, news and speeches, in shuffled chunks of 8,000 characters."""
        names = ["gutenberg", "movie_reviews", "reuters", "state_union"]
        texts = [" ".join(text.split()) for name in names for text in self.read_corpus(name)]
        chunks = [
            text[offset : offset + 8000] for text in texts for offset in range(0, len(text), 8000)
        ]
        random.Random(0).shuffle(chunks)
        return chunks
