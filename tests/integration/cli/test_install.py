"""The installed Tandem, its shell completions and its recipe schema."""

import json
import os
import re
import shutil
import subprocess
import time

import jsonschema
import pytest
import yaml
from guides import run_doc_commands
from program import BIN, ENVIRONMENT, ROOT, SOAK, run_program
from runs import load_exported_model, read_jsonl


def run_long_command(*command, **options):
    """Runs a command with no timeout, and does not capture its output."""
    subprocess.run(command, check=True, **options)


def assert_learned(directory):
    first, *_, last = read_jsonl(directory / "validation.jsonl")
    assert last["sets"]["holdout"]["loss"] < 0.7 * first["sets"]["holdout"]["loss"]


def assert_ignores_working_directory_libraries(program, directory):
    """The working directory may contain an untrusted model or dataset."""
    directory.mkdir()
    for name in ("libc10.so", "libstdc++.so.6", "libm.so.6"):
        (directory / name).write_text("no library")
    assert run_program("--version", program=program, cwd=directory).stdout.startswith("tandem ")


def test_no_library_is_loaded_from_the_working_directory(tmp_path):
    assert_ignores_working_directory_libraries("tandem", tmp_path / "download")


def test_an_external_program_trains_a_custom_model(tmp_path):
    prefix = tmp_path / "prefix"
    run_program("--install", BIN.parent, "--prefix", prefix, program=ENVIRONMENT / "bin/cmake")
    assert_ignores_working_directory_libraries(prefix / "bin/tandem", tmp_path / "download")
    path = f"{ENVIRONMENT / 'bin'}:{os.environ['PATH']}"
    # `./run install` would have put the environment in the same prefix.
    prefixes = f"{prefix}:{ENVIRONMENT}"
    run_doc_commands("adding-a-model", tmp_path, steps=None, PATH=path, CMAKE_PREFIX_PATH=prefixes)
    assert_learned(tmp_path / "runs/shallow")
    assert json.loads((tmp_path / "runs/shallow/model/config.json").read_text())["architectures"]
    assert (prefix / "share/bash-completion/completions/tandem").stat().st_size > 0


def test_the_versions_agree():
    package = yaml.safe_load((ROOT / "packaging/conda/recipe.yaml").read_text())
    version = package["package"]["version"]
    assert run_program("--version").stdout == f"tandem {version}\n"
    assert f"## {version}\n" in (ROOT / "CHANGELOG.md").read_text()
    pins = yaml.safe_load((ROOT / "environment.yml").read_text())["dependencies"]
    needed = {pin for pin in pins if not re.match("ccache|gtest|benchmark", pin)}
    listed = [
        requirement
        for requirements in package["requirements"].values()
        for requirement in requirements
    ]
    assert {
        re.sub(r"\.\*|_linux-64", "", requirement).replace(" ", "=") for requirement in listed
    } == needed


def test_the_schema_accepts_the_same_recipes_as_tandem(training_run):
    schema = json.loads(run_program("train", "--schema").stdout)
    jsonschema.Draft7Validator.check_schema(schema)
    training_run.train("train.steps=1")
    for file in [*ROOT.glob("recipes/*.yaml"), training_run.output / "recipe.yaml"]:
        jsonschema.validate(yaml.safe_load(file.read_text()), schema)
    for invalid_recipe in [
        "optimiser: {}",
        "optimizer: {name: sgd}",
        "optimizer: {beta1: 1}",
        "train: {steps: 0}",
        "train: {batch: 1.5}",
        "train: {seed: auto}",
        "data: {shuffle: 3}",
        "log: {wandb: {project: [a]}}",
    ]:
        assert not jsonschema.Draft7Validator(schema).is_valid(yaml.safe_load(invalid_recipe)), (
            invalid_recipe
        )
        training_run.recipe.write_text(invalid_recipe)
        assert training_run.train(status=2).stderr.startswith(f"error: {training_run.recipe}:1:")


COMPLETIONS = {
    "tandem ge": ["generate"],
    "tandem swarm i": ["init", "invite"],
    "tandem swarm invite x y --d": ["--days"],
    "tandem train r.yaml --dr": ["--dry-run"],
    "tandem train r.yaml optimizer.be": ["optimizer.beta1=", "optimizer.beta2="],
    "tandem generate optimizer.be": [],
}


@pytest.mark.parametrize(
    "shell", ["bash", *(pytest.param(name, marks=pytest.mark.soak) for name in ("zsh", "fish"))]
)
def test_completion(shell):
    script = run_program("completion", shell).stdout
    env = {"PATH": f"{BIN}:{SOAK / 'bin'}:{os.environ['PATH']}"}
    program = shutil.which(shell, path=env["PATH"])
    for line, expected in COMPLETIONS.items():
        query = {
            "bash": f"COMP_WORDS=({line}); COMP_CWORD={line.count(' ')}; _tandem",
            "zsh": f"ask() {{ emulate -L sh; COMP_WORDS=({line}); COMP_CWORD={line.count(' ')};"
            " _tandem; }; ask",
            "fish": f"complete --do-complete '{line}'",
        }[shell]
        query += "" if shell == "fish" else '; echo "${COMPREPLY[@]}"'
        start = "autoload -U compinit && compinit -D -u\n" if shell == "zsh" else ""
        words = run_program("-c", start + script + query, program=program, env=env).stdout.split()
        if shell != "bash":  # zsh and fish apply their own matching rules
            words = [word for word in words if word.startswith(line.split()[-1])]
        assert words == expected


@pytest.mark.soak
def test_a_fresh_clone_passes_and_its_installation_is_self_contained(tmp_path):
    run_long_command("git", "clone", ROOT.as_uri(), tmp_path / "checkout")
    caches = ["CCACHE_DIR", "CONDA_PKGS_DIRS", "HF_HOME", "TANDEM_CACHE", "XDG_CACHE_HOME"]
    env = os.environ | {name: str(tmp_path / name) for name in caches}
    for arguments in (["train", "recipes/demo.yaml"], ["test"], ["install", tmp_path / "prefix"]):
        start_time = time.monotonic()
        run_long_command("./run", *arguments, cwd=tmp_path / "checkout", env=env)
        print(f"./run {arguments[0]} took {time.monotonic() - start_time:.0f} s")
    shutil.rmtree(tmp_path / "checkout")
    program, installed_environment = (
        tmp_path / "prefix/bin/tandem",
        tmp_path / "prefix/libexec/tandem",
    )
    demo = tmp_path / "prefix/share/tandem/recipes/demo.yaml"
    run_program("train", demo, "parallel.processes=2", program=program, cwd=tmp_path)
    assert_learned(tmp_path / "runs/demo")
    load_exported_model(tmp_path / "runs/demo/model")
    run_doc_commands(
        "adding-a-model",
        tmp_path,
        steps=None,
        PATH=f"{installed_environment / 'bin'}:/usr/bin:/bin",
    )
    assert_learned(tmp_path / "runs/shallow")


@pytest.mark.soak
def test_the_conda_package_trains_the_demo(tmp_path):
    """rattler-build installs it in a new environment, and runs the recipe's tests there."""
    command = ["build", "--recipe", ROOT / "packaging/conda", "--channel", "conda-forge"]
    run_long_command(SOAK / "bin/rattler-build", *command, "--output-dir", tmp_path)
    assert list(tmp_path.glob("linux-64/tandem-*.conda"))
