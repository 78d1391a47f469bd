"""Passes a run's lines from stdin, which is a socket, to Weights & Biases."""

import html
import json
import os
import sys
from typing import Any


def forward_logs() -> None:
    # `python -c` would look for the package in the working directory first.
    sys.path[:] = filter(None, sys.path)
    import wandb

    lines = map(json.loads, sys.stdin.buffer)
    run = wandb.init(
        **{key: value for key, value in next(lines).items() if value},
        resume="allow",
        settings=wandb.Settings(console="off"),
    )
    # W&B's own step must not decrease, but Tandem's does when it resumes after a crash.
    run.define_metric("*", step_metric="step")
    for line in lines:
        row: dict[str, Any] = {"step": line["step"], **dict(line.get("scalars", []))}
        if "text" in line:
            row["samples/text"] = wandb.Html(f"<pre>{html.escape(line['text'])}</pre>")
        if "picture" in line:
            row["samples/pictures"] = wandb.Image(line["picture"])
        run.log(row)
    run.finish()


try:
    forward_logs()
except Exception as error:
    advice = f"; install it for {sys.executable}, or set TANDEM_PYTHON"
    os.write(0, f"{error}{advice if isinstance(error, ImportError) else ''}".encode())
