"""Runs the commands of a documentation page."""

import os
import re
import shutil
import signal
import subprocess
import tempfile
from contextlib import suppress

import yaml
from program import BIN, ROOT
from swarms import find_free_address


def parse_code_blocks(page):
    """Returns the language and the text of each code block."""
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def shorten_recipe(file, steps):
    recipe = yaml.safe_load(file.read_text())
    if "model" not in recipe:
        return
    train = recipe.get("train", {})
    train = {key: train[key] for key in train.keys() - {"epochs", "tokens"}}
    overrides = {"train": train | {"steps": steps}, "eval": {"limit": 2}, "schedule": {}}
    file.write_text(yaml.safe_dump(recipe | overrides))


def run_doc_commands(name, directory, steps=2, **env):
    """Runs the `sh` blocks of NAME.md in a copy of the checkout, with recipes limited to `steps`.

    A block that starts with a file name in a comment is first saved as that file.
    """
    for subdirectory in ("docs", "examples", "recipes", "src"):
        shutil.copytree(ROOT / subdirectory, directory / subdirectory)
    [page] = [*ROOT.glob(f"docs/guides/{name}.md"), *ROOT.glob(f"docs/internals/{name}.md")]
    script = ""
    for language, text in parse_code_blocks(page):
        if language == "sh":
            script += text.replace("127.0.0.1:7447", find_free_address())
        elif file := re.match(r"# (\S+\.yaml)\b", text):
            (directory / file[1]).write_text(text)
    for recipe in directory.rglob("*.yaml") if steps else []:
        shorten_recipe(recipe, steps)
    env = os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}"} | env
    with tempfile.TemporaryFile("w+") as log:
        command = ["bash", "-euxc", script]
        options = {"stdout": log, "stderr": log, "start_new_session": True}
        with subprocess.Popen(command, cwd=directory, env=env, **options) as shell:
            try:
                shell.wait(280)
            finally:
                if shell.returncode != 0:
                    with suppress(ProcessLookupError):
                        os.killpg(shell.pid, signal.SIGKILL)
        log.seek(0)
        assert script and shell.returncode == 0, log.read()
