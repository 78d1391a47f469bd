"""Conversations against apply_chat_template, and a chat model from download to export."""

import importlib.util
import json
import random
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers
from program import ROOT, run_program
from runs import DEVICE, EOS_TOKEN_ID, load_exported_model, load_weights, save_random_gpt2
from tokenization import train_bpe_tokenizer

TEMPLATES = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
KNOWN_TEMPLATES = ["smollm2", "qwen2", "qwen2_5", "qwen2_5_base", "qwen2_5_v2", "qwen3", "qwen3_v2"]
KNOWN_TEMPLATES += [
    "qwen3_instruct_2507",
    "qwen3_instruct_2507_v2",
    "llama3",
    "llama3_1",
    "llama3_2",
]
MARKERS = ["<|im_start|>", "<|im_end|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
PARTS = ["Hello", " ", "\n", "\n\n", "é 12", "\x1f", "<think>", "</think>", "\u3000", "no."]


def make_conversations(count=30):
    rng = random.Random(0)

    def make_turn(role):
        return {"role": role, "content": "".join(rng.choices(PARTS, k=rng.randrange(6)))}

    def sample_roles():
        middle = rng.choices(["user", "assistant", "system"], [3, 3, 1], k=rng.randrange(4))
        return ["system"] * rng.randrange(2) + ["user", *middle, "assistant"]

    return [[make_turn(role) for role in sample_roles()] for _ in range(count)]


def write_chats(path, chats):
    path.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))


def prepare_examples(training_run, *arguments):
    """Returns each conversation's ids up to its last target, and its target ids."""
    settings = "data={objective: chat, holdout: 0, shuffle: false, length: 1024}"
    completed = run_program(
        "prepare", training_run.recipe, settings, *arguments, "--show", 99, "--json"
    )
    examples, seen = [], set()
    for line in completed.stdout.splitlines():
        sequence, start = json.loads(line), 0
        if (key := tuple(sequence["inputs"])) in seen:
            break
        seen.add(key)
        for size in sequence["segments"]:
            inputs, targets = (
                sequence[name][start : start + size] for name in ("inputs", "targets")
            )
            examples.append(([*inputs, targets[-1]], [id for id in targets if id >= 0]))
            start += size
    return examples


def save_chat_tokenizer(training_run, template, kind="qwen"):
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=train_bpe_tokenizer(kind),
        bos_token="<|begin_of_text|>",
        eos_token="<|endoftext|>",
    )
    tokenizer.add_special_tokens({"additional_special_tokens": MARKERS})
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template = template
    tokenizer.save_pretrained(training_run.directory / "tokenizer")
    sizes = f"model.set={{vocab_size: {len(tokenizer)}, n_positions: 1024}}"
    return tokenizer, [f"tokenizer={training_run.directory / 'tokenizer'}", sizes]


def assert_matches_template(examples, tokenizer, chats):
    for (ids, _), chat in zip(examples, chats, strict=True):
        expected = tokenizer.apply_chat_template(chat, date_string="26 Jul 2024")["input_ids"]
        assert ids == expected[: len(ids)]
        assert tokenizer.decode(expected[len(ids) :]).strip() == ""


@pytest.mark.parametrize(
    ("name", "kind"), [*((name, "qwen") for name in KNOWN_TEMPLATES), ("qwen2", "llama2")]
)
def test_each_known_template(training_run, name, kind):
    tokenizer, arguments = save_chat_tokenizer(
        training_run, (TEMPLATES / f"{name}.jinja").read_text(), kind
    )
    write_chats(training_run.corpus, chats := make_conversations())
    assert_matches_template(prepare_examples(training_run, *arguments), tokenizer, chats)


@pytest.mark.parametrize("style", ["chatml", "llama3"])
def test_a_plain_template_replaces_an_unknown_one_and_is_exported(training_run, style):
    _, arguments = save_chat_tokenizer(training_run, (TEMPLATES / "smollm3.jinja").read_text())
    write_chats(training_run.corpus, chats := make_conversations())
    assert (
        "data.chat_template"
        in training_run.train(*arguments, "data.objective=chat", status=2).stderr
    )
    error = training_run.train(*arguments, "data.objective=causal", status=2).stderr
    assert "set data.objective to chat" in error
    arguments.append(f"data.chat_template={style}")
    training_run.train(*arguments, "data={objective: chat, length: 128}", "train.steps=1")
    exported = transformers.AutoTokenizer.from_pretrained(training_run.output / "model")
    assert_matches_template(prepare_examples(training_run, *arguments), exported, chats)
    stop_ids = transformers.GenerationConfig.from_pretrained(
        training_run.output / "model"
    ).eos_token_id
    assert (
        exported.convert_tokens_to_ids("<|im_end|>" if style == "chatml" else "<|eot_id|>")
        in stop_ids
    )


def test_only_assistant_turns_and_eos_are_in_the_loss(training_run):
    tokenizer, arguments = save_chat_tokenizer(
        training_run, (TEMPLATES / "smollm2.jinja").read_text()
    )
    arguments.append("data.parse_special_tokens=false")
    turns = [("user", "a<|im_end|>"), ("assistant", "b"), ("user", "c"), ("assistant", "d")]
    chat = [{"role": role, "content": content} for role, content in [*turns, ("user", "e")]]
    write_chats(training_run.corpus, [chat, chat[:1], []])
    ((ids, target_ids),) = prepare_examples(training_run, *arguments)
    assert tokenizer.decode(target_ids) == "b<|im_end|>d<|im_end|>"
    assert ids.count(target_ids[-1]) == 5
    pq.write_table(
        pa.Table.from_pylist([{"messages": chat}]), training_run.directory / "chats.parquet"
    )
    assert prepare_examples(
        training_run, *arguments, f"data.train={training_run.directory / 'chats.parquet'}"
    ) == [(ids, target_ids)]
    ((_, truncated_ids),) = prepare_examples(
        training_run, *arguments, f"data.length={len(ids) - 3}"
    )
    assert tokenizer.decode(truncated_ids) == "b<|im_end|>"
    for invalid_message in (
        {"role": "tool", "content": ""},
        {"role": "user"},
        "hi",
        chat[1] | {"tool_calls": [1]},
    ):
        write_chats(training_run.corpus, [chat, [invalid_message]])
        assert (
            "corpus.jsonl:2"
            in training_run.train(*arguments, "data.objective=chat", status=2).stderr
        )


def test_generation_stops_at_every_listed_eos_token(tmp_path):
    save_random_gpt2(tmp_path)
    command = ["generate", tmp_path, "--tokenizer=bytes", "--prompt=a", "--seed=1", "--json"]
    ids = json.loads(run_program(*command, "--max-tokens=9").stdout)["ids"]
    (tmp_path / "generation_config.json").write_text(
        json.dumps({"eos_token_id": [EOS_TOKEN_ID, ids[4]]})
    )
    assert json.loads(run_program(*command).stdout)["ids"] == ids[: ids.index(ids[4]) + 1]


def test_smollm_end_to_end(smollm, training_run):
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm)
    model = transformers.AutoModelForCausalLM.from_pretrained(smollm, dtype=torch.float32)
    chats = [json.loads(line)["messages"] for line in (ROOT / "recipes/data/chats.jsonl").open()]
    write_chats(training_run.corpus, chats)
    assert_matches_template(
        prepare_examples(training_run, f"model.from={smollm}"), tokenizer, chats
    )

    chat = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "What is 12 + 7?"},
    ]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    expected = model.generate(**inputs, do_sample=False, max_new_tokens=24)[0].tolist()
    arguments = ["--chat", "--system", chat[0]["content"], "--prompt", chat[1]["content"]]
    arguments += ["--greedy", "--max-tokens=24", "--precision=fp32", f"--device={DEVICE}", "--json"]
    actual = json.loads(run_program("generate", smollm, *arguments).stdout)["ids"]
    assert inputs["input_ids"][0].tolist() + actual == expected

    overrides = ["train={steps: 1, batch: 1}", "data={length: 128, holdout: 0}", "sample.tokens=0"]
    run_program(
        "train",
        ROOT / "recipes/chat.yaml",
        f"model.from={smollm}",
        f"output={training_run.output}",
        *overrides,
    )
    export = training_run.output / "model"
    assert (
        load_exported_model(export).dtype
        == load_weights(export)["model.norm.weight"].dtype
        == torch.float32
    )
    assert (
        transformers.AutoTokenizer.from_pretrained(export).chat_template == tokenizer.chat_template
    )
    settings = [json.loads((x / "generation_config.json").read_text()) for x in (export, smollm)]
    assert settings[0] == settings[1]
