"""The documentation's commands run, and its flags, options, links and test names exist."""

import json
import re
import shlex
from functools import cache

import jsonschema
import pytest
import yaml
from guides import parse_code_blocks, run_doc_commands
from program import ROOT, run_program
from swarms import needs_swarm

RUN_SCRIPT = (ROOT / "run").read_text()
PAGES = [ROOT / "README.md", ROOT / "tests/README.md", *sorted(ROOT.glob("docs/**/*.md"))]


@pytest.mark.parametrize(
    ("guide", "result"),
    [
        ("fine-tuning", "keeper/model.safetensors"),
        ("pretraining", "report.html"),
        ("distributed", "runs/demo/model/model.safetensors.index.json"),
        pytest.param(
            "swarm", "runs/ada/model/config.json", marks=[needs_swarm, pytest.mark.serial]
        ),
        ("images", "red.png"),
        ("evaluation", "scores.json"),
    ],
)
def test_guide_commands_run(guide, result, tmp_path, request):
    if guide == "fine-tuning":
        request.getfixturevalue("smollm")
    run_doc_commands(guide, tmp_path)
    assert (tmp_path / result).stat().st_size > 0


@needs_swarm
def test_every_flag_and_option_in_an_example_exists():
    schema = json.loads(run_program("train", "--schema").stdout)
    get_help = cache(lambda *command: run_program(*command, "--help").stdout)
    for language, text in (block for page in PAGES for block in parse_code_blocks(page)):
        if language == "yaml" and "context:" not in text:
            jsonschema.validate(yaml.safe_load(text), schema)
        for line in re.findall(r"^(?:tandem|\./run) (.*)", text.replace("\\\n", ""), re.MULTILINE):
            arguments = shlex.split(line, comments=True)
            if (
                arguments[0] == "translate"
                or f"{arguments[0]})" in RUN_SCRIPT
                or f"{arguments[0]} |" in RUN_SCRIPT
            ):
                continue
            help_text = get_help(*arguments[: 2 if arguments[0] == "swarm" else 1])
            for argument in arguments:
                assert not argument.startswith("--") or argument.split("=")[0] in help_text, line
                if option := re.match(r"(\w+)\.(\w+)[\w.]*=", argument):
                    assert option[2] in schema["properties"][option[1]]["properties"], line


def test_links_and_anchors_resolve():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_each_pitfall_names_tests_that_exist():
    sources = "".join(
        f.read_text() for kind in ("py", "cpp") for f in ROOT.glob(f"tests/**/*.{kind}")
    )
    section = (ROOT / "tests/README.md").read_text().split("## Pitfalls")[1]
    rows = re.findall(r"^\| [^|]+ \| (`.*) \|$", section, re.MULTILINE)
    assert rows
    for name in re.findall(r"`(\w+)`", " ".join(rows)):
        assert re.search(rf"def test_{name}\(|,\s+{name}\) {{", sources), name
