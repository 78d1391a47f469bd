"""lm-evaluation-harness's built-in tasks, on records from a local file."""

import json
import os
from pathlib import Path
from typing import Any

import datasets
import lm_eval
from lm_eval.api.task import ConfigurableTask
from lm_eval.tasks._yaml_loader import load_yaml

os.environ["DISABLE_MULTIPROC"] = "1"  # otherwise lm-eval forks for two bootstrap samples

FILES = {
    "lambada": "lambada/lambada_openai",
    "piqa": "piqa/piqa",
    "hellaswag": "hellaswag/hellaswag",
    "winogrande": "winogrande/default",
    "mathqa": "mathqa/mathqa",
    "pubmedqa": "pubmedqa/pubmedqa",
    "arc_easy": "arc/arc_easy",
    "arc_challenge": "arc/arc_challenge",
}


def read_records(path: Path) -> list[dict[str, Any]]:
    if path.suffix == ".json":
        return list(json.loads(path.read_text()).values())
    records = [json.loads(line) for line in path.read_text().splitlines()]
    if (labels := path.with_name(path.stem + "-labels.lst")).exists():
        for record, label in zip(records, labels.read_text().split(), strict=True):
            record["label"] = int(label)
    return records


def make_task(name: str, records: list[dict[str, Any]], shots: int = 0) -> Any:
    """The few-shot examples are the first records other than the evaluated one."""
    config = load_yaml(Path(lm_eval.__file__).parent / "tasks" / f"{FILES[name]}.yaml")
    if "gold" in records[0]:  # HellaSwag, cleaned already
        config |= {"process_docs": None, "doc_to_target": "gold"}
    data = datasets.DatasetDict(test=datasets.Dataset.from_list(records))
    config |= {"training_split": None, "validation_split": None, "test_split": "test"}
    config |= {"fewshot_split": "test", "fewshot_config": {"sampler": "first_n"}}
    config |= {"task": name, "num_fewshot": shots, "custom_dataset": lambda **_: data}
    return ConfigurableTask(config=config)


def evaluate(model: Any, task: Any) -> tuple[dict[str, float], list[list[tuple[float, bool]]]]:
    """Returns the metrics, and (log-likelihood, is greedy) for each choice of each record."""
    name = task.config.task
    completed = lm_eval.evaluate(model, {"tasks": {name: task}, "groups": {}}, bootstrap_iters=2)
    metrics = {
        k.removesuffix(",none"): v for k, v in completed["results"][name].items() if "," in k
    }
    return metrics, [sample["filtered_resps"] for sample in completed["samples"][name]]
