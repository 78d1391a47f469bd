"""The tokenizers of SmolLM, Qwen, Llama 3 and Llama 2, against Hugging Face's."""

import json

import pytest
from program import run_program
from tokenization import (
    EOS_TOKEN,
    LLAMA_EDGE_CASES,
    encode_text,
    make_mixed_text,
    save_tokenizer,
    train_bpe_tokenizer,
)
from transformers import AutoTokenizer, LlamaTokenizer, Qwen2Tokenizer

KINDS = ["smollm", "qwen", "llama3", "llama2", "llama2, old", "llama2, phrases"]


@pytest.mark.parametrize("kind", KINDS)
def test_ids_match_unchunked_chunked_and_after_saving(kind, tmp_path):
    oracle, text = train_bpe_tokenizer(kind), "x" + make_mixed_text(1, LLAMA_EDGE_CASES)
    directory = save_tokenizer(oracle, tmp_path)
    for flags in ([], ["--special-tokens"]):
        oracle.encode_special_tokens = not flags
        expected = oracle.encode(text, add_special_tokens=False).ids
        assert encode_text(directory, text, *flags) == expected
    completed = run_program(directory, tmp_path / "again", input=text, program="probe_tokenizer")
    assert json.loads(completed.stdout)["ids"] == expected
    assert encode_text(tmp_path / "again", text, "--special-tokens") == expected
    assert AutoTokenizer.from_pretrained(tmp_path / "again").encode(text) == oracle.encode(text).ids


@pytest.mark.parametrize("legacy", [False, True])
def test_llamas_class_replaces_the_old_normalizer(tmp_path, legacy):
    save_tokenizer(train_bpe_tokenizer("llama2, old"), tmp_path)
    settings = {
        "tokenizer_class": "LlamaTokenizer",
        "legacy": legacy,
        "eos_token": EOS_TOKEN,
        "unk_token": EOS_TOKEN,
    }
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    text = make_mixed_text(2, LLAMA_EDGE_CASES)
    expected = LlamaTokenizer.from_pretrained(tmp_path).encode(text, add_special_tokens=False)
    assert encode_text(tmp_path, text, "--special-tokens") == expected


def test_qwen_tokenizer_class_sets_the_split_pattern(tmp_path):
    train_bpe_tokenizer("qwen").model.save(str(tmp_path))
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "Qwen2Tokenizer"}')
    text = make_mixed_text(2, LLAMA_EDGE_CASES)
    assert encode_text(tmp_path, text, "--special-tokens") == Qwen2Tokenizer.from_pretrained(
        tmp_path
    ).encode(text)


@pytest.mark.parametrize("objective", ["causal", "completion"])
def test_each_example_begins_with_the_bos_token(training_run, objective):
    oracle = train_bpe_tokenizer("llama2")
    record = {"text": "Hello, world", "prompt": "Hello,", "completion": " world"}
    training_run.corpus.write_text((json.dumps(record) + "\n") * 2)
    arguments = [
        f"tokenizer={save_tokenizer(oracle, training_run.directory)}",
        f"model.set.vocab_size={oracle.get_vocab_size()}",
    ]
    arguments += [f"data={{objective: {objective}, holdout: 0}}", "--show", 1, "--json"]
    (sequence,) = map(
        json.loads, run_program("prepare", training_run.recipe, *arguments).stdout.splitlines()
    )
    assert sequence["inputs"] == oracle.encode("Hello, world").ids * 2
