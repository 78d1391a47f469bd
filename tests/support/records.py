"""Runs `tandem prepare` on records, with a byte tokenizer, and decodes its sequences."""

import json

from program import run_program

CONFIG = {"model_type": "gpt2", "vocab_size": 257, "n_embd": 8, "n_head": 1, "n_layer": 1}
# The byte tokenizer's EOS token, and the two tokens that ChatML adds.
SPECIAL_TOKENS = {256: "$", 257: "<", 258: ">"}
CHATML = "data.chat_template=chatml"


def format_jsonl(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def make_messages(*contents):
    """Alternating turns of the user and the assistant."""
    roles = ["user", "assistant"] * len(contents)
    return [{"role": role, "content": text} for role, text in zip(roles, contents, strict=False)]


def decode_segment(inputs, targets):
    """The text, with each run of tokens that are in the loss in square brackets."""
    ids = [*inputs, targets[-1]]
    in_loss = [False, *(target >= 0 for target in targets)]
    pieces = [SPECIAL_TOKENS.get(id) or chr(id) for id in ids]
    pieces = [f"[{piece}]" if mask else piece for piece, mask in zip(pieces, in_loss, strict=True)]
    return "".join(pieces).replace("][", "")


class Workspace:
    """A directory with a recipe for a tiny GPT-2."""

    def __init__(self, directory):
        self.directory = directory
        self.write("config.json", json.dumps(CONFIG))
        recipe = {"model": {"config": "config.json"}, "data": {"holdout": 0, "shuffle": False}}
        self.write("recipe.yaml", json.dumps(recipe | {"output": "run"}))

    def write(self, name, content):
        """`content` is text, bytes or a list of records. Returns `name`."""
        content = format_jsonl(content) if isinstance(content, list) else content
        path = self.directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return name

    def run(self, *arguments, **options):
        return run_program(*arguments, cwd=self.directory, **options)

    def get_examples(self, path, *arguments):
        """The decoded segments of an epoch. `self.log` is the command's stderr."""
        overrides = [f"data.train={path}", *arguments] if path else arguments
        completed = self.run("prepare", "recipe.yaml", *overrides, "--show", 9999, "--json")
        self.log = completed.stderr
        examples = []
        for sequence in map(json.loads, completed.stdout.splitlines()):
            start = 0
            for size in sequence["segments"]:
                part = slice(start, start := start + size)
                examples.append(decode_segment(sequence["inputs"][part], sequence["targets"][part]))
        return examples

    def get_error(self, path, *arguments):
        return self.run("prepare", "recipe.yaml", f"data.train={path}", *arguments, status=2).stderr
