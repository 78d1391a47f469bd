"""The dependency rules of docs/internals/architecture.md."""

import re

from program import ROOT

SOURCE_ROOT = ROOT / "src/tandem"
LIBTORCH_FREE_DIRECTORIES = [
    "core",
    "io",
    "kernels",
    "distributed",
    "tokenizer",
    "data",
    "logging",
    "swarm/protocol",
    "swarm/transport",
    "tools/report",
]
MODEL_TYPES = {"gpt2", "gptj", "llama", "qwen2", "qwen3", "t5", "albert", "dalle", "vqgan"}
# The registry's list, the converters of research scripts, and transformers' tokenizer classes.
ARCHITECTURE_AWARE_PATHS = ["models/builtin.cpp", "tools/translate", "tokenizer"]
# Matches comments and character literals too, so that a quote in one does not start a string.
CPP_TOKEN = re.compile(
    r"""
    //[^\n]* | /\*.*?\*/ | '(?:[^'\\\n]|\\.)'
    | R"(?P<delimiter>\w*)\((?P<raw>.*?)\)(?P=delimiter)"
    | "(?P<plain>(?:[^"\\\n]|\\.)*)"
    """,
    re.DOTALL | re.VERBOSE,
)


def list_sources(directory):
    suffixes = (".cpp", ".h", ".cu", ".cuh")
    files = sorted(path for path in (SOURCE_ROOT / directory).rglob("*") if path.suffix in suffixes)
    assert files, directory
    return files


def list_includes(file):
    return re.findall(r'^\s*#\s*include\s*["<]([^">]+)', file.read_text(), re.MULTILINE)


def list_string_literals(file):
    literals = (match["plain"] or match["raw"] for match in CPP_TOKEN.finditer(file.read_text()))
    return [literal for literal in literals if literal]


def read_layer_order():
    """Returns the first column of the page's table whose first row is `core`."""
    page = (ROOT / "docs/internals/architecture.md").read_text()
    table = re.search(r"^\| `core` \|.*\n(?:\|.*\n)*", page, re.MULTILINE)[0]
    return re.findall(r"^\| `(\w+)` \|", table, re.MULTILINE)


def test_the_table_lists_every_top_level_directory():
    directories = [path.name for path in SOURCE_ROOT.iterdir() if path.is_dir()]
    assert sorted(read_layer_order()) == sorted(directories)


def test_a_layer_includes_only_itself_and_earlier_layers():
    layers = read_layer_order()
    violations = [
        f"{file.relative_to(ROOT)}: {header}"
        for index, layer in enumerate(layers)
        for file in list_sources(layer)
        for header in list_includes(file)
        if header.startswith("tandem/") and header.split("/")[1] not in layers[: index + 1]
    ]
    assert violations == []


def test_libtorch_free_directories_include_no_libtorch_header():
    violations = [
        f"{file.relative_to(ROOT)}: {header}"
        for directory in LIBTORCH_FREE_DIRECTORIES
        for file in list_sources(directory)
        for header in list_includes(file)
        if header.startswith(("ATen/", "c10/", "torch/"))
    ]
    assert violations == []


def test_only_an_architectures_directory_refers_to_it():
    architectures = [path for path in (SOURCE_ROOT / "models").iterdir() if path.is_dir()]
    assert architectures
    header_prefixes = tuple(f"tandem/models/{path.name}/" for path in architectures)
    exempt_paths = [*architectures, *(SOURCE_ROOT / path for path in ARCHITECTURE_AWARE_PATHS)]
    violations = []
    for file in list_sources("."):
        if not any(map(file.is_relative_to, exempt_paths)):
            names = [header for header in list_includes(file) if header.startswith(header_prefixes)]
            names += MODEL_TYPES.intersection(list_string_literals(file))
            violations += [f"{file.relative_to(ROOT)}: {name}" for name in names]
    assert violations == []
