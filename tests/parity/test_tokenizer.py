"""`tandem tokenize` against Hugging Face's tokenizers."""

import json
import random

import pytest
from program import ROOT, run_program
from tokenization import EOS_TOKEN, encode_text, make_mixed_text, save_tokenizer
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers


def assert_same_ids(name, oracle, text):
    for flags in ([], ["--special-tokens"]):
        oracle.encode_special_tokens = not flags
        assert encode_text(name, text, *flags) == oracle.encode(text).ids


def make_untrained_tokenizer(vocabulary=None, merges=None):
    tokenizer = Tokenizer(models.BPE(vocabulary or {}, merges or []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


@pytest.fixture
def small_tokenizer():
    tokenizer = make_untrained_tokenizer()
    trainer = trainers.BpeTrainer(
        vocab_size=2000,
        special_tokens=[EOS_TOKEN],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([make_mixed_text(0)], trainer)
    return tokenizer


def test_gpt2_ids(gpt2):
    oracle = Tokenizer.from_file(str(gpt2 / "tokenizer.json"))
    source = (ROOT / "src/tandem/core/options.cpp").read_text()
    long_word = "".join(random.Random(0).choices("etaoinsh", k=100_000))
    for name in (gpt2, gpt2 / "vocab.json"):
        assert_same_ids(name, oracle, make_mixed_text(1) + source + long_word)


@pytest.mark.parametrize("prefix_space", [False, True])
def test_added_tokens(small_tokenizer, tmp_path, prefix_space):
    small_tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=prefix_space)
    special = [AddedToken("<mask>", lstrip=True), AddedToken("<sep>", rstrip=True), "<s>", "<s><s>"]
    plain = ["ask>", "ello, w", "世界", "\t\t", AddedToken("or", normalized=False), "p><"]
    small_tokenizer.add_special_tokens(special)
    small_tokenizer.add_tokens(plain)
    text = make_mixed_text(2, map(str, special + plain))
    assert_same_ids(save_tokenizer(small_tokenizer, tmp_path), small_tokenizer, text)


def test_every_character_is_in_the_same_class(tmp_path):
    """`a`, `1` and `.` merge with any following byte, unless a word boundary is between them."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = [(probe, byte) for probe in "a1." for byte in alphabet]
    tokens = alphabet + ["".join(merge) for merge in merges]
    oracle = make_untrained_tokenizer({token: index for index, token in enumerate(tokens)}, merges)
    # The other planes are unassigned or for private use.
    codes = [*range(0xD800), *range(0xE000, 0x34000), *range(0xE0000, 0xE0200), 0x10FFFF]
    text = "".join(f"a{c}1{c}.{c}" for c in map(chr, codes))
    assert encode_text(save_tokenizer(oracle, tmp_path), text) == oracle.encode(text).ids


def test_vocabulary_and_merges_with_their_side_files(small_tokenizer, tmp_path):
    from transformers import AutoTokenizer

    small_tokenizer.model.save(str(tmp_path))
    size = small_tokenizer.get_vocab_size()
    files = {
        "added_tokens.json": {"世界 ": size, "<pad>": size + 1},
        "special_tokens_map.json": {"pad_token": "<pad>", "additional_special_tokens": ["<b>"]},
        "tokenizer_config.json": {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True},
    }
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
    oracle = AutoTokenizer.from_pretrained(tmp_path)
    text = make_mixed_text(3, ["世界 ", "<pad>", "<b>"])
    assert_same_ids(tmp_path, oracle.backend_tokenizer, text)

    oracle.save_pretrained(tmp_path / "saved")
    assert_same_ids(tmp_path / "saved", oracle.backend_tokenizer, text)


def test_decoding(small_tokenizer, tmp_path):
    def decode(ids):
        completed = run_program("tokenize", tmp_path, "--decode", "--json", input=ids)
        return json.loads(completed.stdout)["text"]

    save_tokenizer(small_tokenizer, tmp_path)
    text = make_mixed_text(4)
    for flags in ([], ["--json"]):
        assert decode(run_program("tokenize", tmp_path, *flags, input=text).stdout) == text
    ids = random.Random(0).choices(range(small_tokenizer.get_vocab_size()), k=5000)
    assert decode(str(ids)) == small_tokenizer.decode(ids, skip_special_tokens=False)


def test_file_argument_and_stdin_inputs(tmp_path):
    (tmp_path / "a.txt").write_bytes("\ufeffé\r\n".encode())
    assert run_program("tokenize", "bytes", tmp_path / "a.txt").stdout == "195 169 10\n"
    assert run_program("tokenize", "bytes", "--text", "é\r").stdout == "195 169 13\n"
    assert run_program("tokenize", "bytes", "--text", "", input="unread").stdout == "\n"
    assert encode_text("bytes", "") == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--decode", "--text", "1 257"], "'257' is not an id"),
        (["--decode", "--text", "1 2x"], "'2x' is not an id"),
        (["--text", "\udce9"], "--text is not UTF-8"),
        (["missing.txt"], "missing.txt"),
    ],
)
def test_invalid_input_is_rejected(arguments, message):
    assert message in run_program("tokenize", "bytes", *arguments, status=2).stderr
