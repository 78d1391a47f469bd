"""Unigram and SentencePiece tokenizers, loaded and trained, against their reference libraries."""

import io
import json
import random
import shutil
import unicodedata

# Import torch before PyPI's wheels, which would load the system's older C++ library.
import torch  # noqa: F401

# isort: split
import pytest
import sentencepiece
from program import ROOT, run_program
from tokenization import PHRASES, SPACES, encode_text
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
)
from transformers import AutoTokenizer

# Versions of SentencePiece break the tie between `w ww` and `ww w` in different ways.
LICENSE = (ROOT / "LICENSE").read_text().replace("www", "web")
PROSE = LICENSE + LICENSE.title()
# Hugging Face's normalization forms use an old version of Unicode.
OLD_CHARACTERS = [
    c for c in map(chr, range(0x20000)) if unicodedata.ucd_3_2_0.category(c) not in ("Cn", "Cs")
]


def make_edge_case_text(seed, extra=(), parts=4000):
    rng = random.Random(seed)
    pools = [
        SPACES,
        "   \n",
        PROSE.split(),
        [*PHRASES, "আমি বাংলায় গান গাই।", "ΟΔΟΣ İstanbul ﬁ ㍿ ｶﾞ 한 \u1112\u1161\u11ab"],
        OLD_CHARACTERS,
        ["``", "''", "▁", "\u0301", "\u0323\u0301", "\u0600", "<0x41>", "0000", "....", *extra],
    ]
    return "".join(rng.choice(rng.choice(pools)) for _ in range(parts))


def encode_with_oracle(oracle, text):
    return oracle(text, add_special_tokens=False).input_ids


def probe_tokenizer(name, directory, *tokens, text=""):
    return json.loads(
        run_program(name, directory, *tokens, program="probe_tokenizer", input=text).stdout
    )


def train_model(**settings):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(PROSE.splitlines() + PHRASES),
        model_writer=model,
        **{"vocab_size": 700, "minloglevel": 2, "num_threads": 1, **settings},
    )
    return model.getvalue()


@pytest.fixture(scope="module")
def spiece():
    return train_model(pad_id=0, eos_id=1, unk_id=2, bos_id=-1)


def assert_saves_and_splits(
    name, directory, text, model_types=("t5", "albert", "gpt2", "gptj", "new")
):
    """Adds two tokens, and compares the chunked, unchunked and saved encodings."""
    size = probe_tokenizer(name, directory)["size"]
    text += "<one> a<two>b"
    actual = probe_tokenizer(name, directory, "<one>", "<two>", text=text)
    assert actual["size"] == size + 2
    assert actual["special"][-2:] == [size, size + 1]
    assert actual["cuts"] > 20
    assert actual["ids"] == encode_text(directory, text, "--special-tokens")
    for model_type in model_types:
        (directory / "config.json").write_text(json.dumps({"model_type": model_type}))
        oracle = AutoTokenizer.from_pretrained(directory)
        assert encode_with_oracle(oracle, text) == actual["ids"], model_type
        assert (len(oracle), oracle.eos_token_id) == (actual["size"], actual["end"])
    assert probe_tokenizer(directory, directory / "again", text=text) == actual
    return oracle


@pytest.mark.parametrize(
    ("name", "eos_token_id", "special"),
    [
        ("google-t5/t5-small", 1, [0, 1, 2, *range(32000, 32100)]),
        ("google/flan-t5-small", 1, [0, 1, 2, *range(32000, 32100)]),
        ("albert/albert-base-v2", 3, [0, 1, 2, 3, 4]),
    ],
)
def test_real_tokenizers(tmp_path, name, eos_token_id, special):
    from huggingface_hub import hf_hub_download

    try:
        for file in ("config.json", "tokenizer.json", "tokenizer_config.json", "spiece.model"):
            shutil.copy(hf_hub_download(name, file), tmp_path)
    except Exception as error:
        pytest.skip(f"the hub is unreachable: {error}")
    oracle = AutoTokenizer.from_pretrained(tmp_path)
    text = make_edge_case_text(1, oracle.all_special_tokens[:6]) + PROSE
    actual = probe_tokenizer(tmp_path, tmp_path / "saved", text=text)
    assert actual["ids"] == encode_with_oracle(oracle, text)
    assert (actual["end"], actual["special"]) == (eos_token_id, special)
    assert not {0, eos_token_id, special[-1]} & set(
        encode_text(tmp_path, text + "<extra_id_0>[MASK]")
    )
    saved = assert_saves_and_splits(tmp_path, tmp_path / "saved", text, ["gptj"])
    assert saved("a", "b").input_ids == oracle("a", "b").input_ids

    (tmp_path / "tokenizer.json").unlink()
    oracle = AutoTokenizer.from_pretrained(tmp_path)
    assert encode_text(tmp_path, text, "--special-tokens") == encode_with_oracle(oracle, text)


def test_a_directory_with_only_a_model_file_matches_its_tokenizer_class(tmp_path, spiece):
    (tmp_path / "spiece.model").write_bytes(spiece)
    (tmp_path / "config.json").write_text('{"model_type": "t5"}')
    text = make_edge_case_text(2, ["</s>", "<extra_id_7>"])
    oracle = AutoTokenizer.from_pretrained(tmp_path)
    assert encode_text(tmp_path, text, "--special-tokens") == encode_with_oracle(oracle, text)
    assert encode_text(tmp_path, "<extra_id_0><extra_id_99>", "--special-tokens") == [799, 700]
    assert_saves_and_splits(tmp_path, tmp_path / "saved", text)


@pytest.mark.parametrize(
    "settings",
    [
        {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1},
        {"model_type": "bpe", "byte_fallback": True, "user_defined_symbols": ["e,"]},
        {"eos_id": -1, "control_symbols": ["[CLS]", "[SEP]"]},
    ],
)
def test_a_standalone_model_file_matches_sentencepiece(tmp_path, settings):
    path = tmp_path / "Mine.MODEL"
    path.write_bytes(train_model(**settings))
    oracle = sentencepiece.SentencePieceProcessor(model_file=str(path))
    text = make_edge_case_text(3, ["</s>", "[SEP]"], parts=1000)
    assert encode_text(path, text) == oracle.encode(text)
    ids = str(oracle.encode("the work, 世界 and  more"))
    assert run_program("tokenize", path, "--decode", input=ids).stdout == "the work, 世界 and more"
    assert_saves_and_splits(path, tmp_path / "saved", PROSE[:6000] + " </s>x")


def test_a_model_without_a_dummy_prefix_matches_sentencepiece(tmp_path):
    model = train_model(add_dummy_prefix=False)
    (tmp_path / "a.model").write_bytes(model)
    actual = probe_tokenizer(tmp_path / "a.model", tmp_path / "saved", text=PROSE[:500])
    assert actual["ids"] == sentencepiece.SentencePieceProcessor(model_proto=model).encode(
        PROSE[:500]
    )


def test_a_long_text_has_the_optimal_unigram_score(tmp_path, spiece):
    (tmp_path / "a.model").write_bytes(spiece)
    oracle = sentencepiece.SentencePieceProcessor(model_proto=spiece)
    ids = encode_text(tmp_path / "a.model", PROSE * 100)
    best = 100 * sum(oracle.get_score(id) for id in oracle.encode(PROSE))
    assert sum(map(oracle.get_score, ids)) == pytest.approx(best, abs=3)


def make_unigram_tokenizer(spiece, byte_fallback=False):
    model = sentencepiece.SentencePieceProcessor(model_proto=spiece)
    # Scores are rounded to multiples of 0.25, which causes many ties.
    pieces = [(model.id_to_piece(i), round(4 * model.get_score(i)) / 4) for i in range(len(model))]
    # With byte tokens, the unknown token cannot hide a difference between two texts.
    pieces += [(f"<0x{byte:02X}>", -50.0) for byte in range(256)]
    tokenizer = Tokenizer(models.Unigram(pieces, 2, byte_fallback))
    tokenizer.add_special_tokens(["<pad>", "</s>", "<unk>", AddedToken("<m>", lstrip=True)])
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.decoder = decoders.Metaspace()
    return tokenizer


@pytest.mark.parametrize("step", range(9))
def test_each_normalizer(tmp_path, spiece, step):
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    charsmap = ModelProto.FromString(spiece).normalizer_spec.precompiled_charsmap
    oracle = make_unigram_tokenizer(spiece, byte_fallback=True)
    oracle.normalizer = [
        normalizers.Precompiled(charsmap),
        normalizers.NFC(),
        normalizers.NFD(),
        normalizers.NFKC(),
        normalizers.NFKD(),
        normalizers.Sequence([normalizers.StripAccents(), normalizers.Replace("''", '"')]),
        normalizers.Lowercase(),
        normalizers.Sequence([normalizers.Strip(False), normalizers.Replace(Regex(" {2,}"), "▁")]),
        normalizers.Strip(),
    ][step]
    oracle.add_tokens(["Köln", AddedToken("世界", normalized=False)])
    oracle.save(str(tmp_path / "tokenizer.json"))
    text = make_edge_case_text(step, ["</s>", "<m>", "KÖLN"])
    assert (
        probe_tokenizer(tmp_path, tmp_path / "saved", text=text)["ids"] == oracle.encode(text).ids
    )
    assert Tokenizer.from_file(str(tmp_path / "saved/tokenizer.json")).encode(text).ids == (
        oracle.encode(text).ids
    )


@pytest.mark.parametrize("scheme", ["always", "never"])
@pytest.mark.parametrize("first", [[], [pre_tokenizers.WhitespaceSplit()]])
def test_each_pre_tokenizer(tmp_path, spiece, scheme, first):
    oracle = make_unigram_tokenizer(spiece)
    steps = [*first, pre_tokenizers.Metaspace(prepend_scheme=scheme)]
    oracle.pre_tokenizer = pre_tokenizers.Sequence(steps)
    oracle.save(str(tmp_path / "tokenizer.json"))
    text = make_edge_case_text(4, ["</s>", "<m>"])
    assert (
        probe_tokenizer(tmp_path, tmp_path / "saved", text=text)["ids"] == oracle.encode(text).ids
    )
    assert encode_text(tmp_path / "saved", text, "--special-tokens") == oracle.encode(text).ids


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("normalizer", {"type": "Nmt"}, '{"type":"Nmt"} is not implemented'),
        ("normalizer", {"type": "Replace", "pattern": {"Regex": "a+"}, "content": ""}, "a+"),
        ("normalizer", {"type": "Precompiled", "precompiled_charsmap": "////AA=="}, "corrupt"),
        ("pre_tokenizer", {"type": "Metaspace", "replacement": "▁", "split": False}, "split"),
        ("pre_tokenizer", None, "pre_tokenizer is null"),
        ("model", {"type": "Unigram", "vocab": [["a", 0]], "unk_id": 1}, "unk_id is 1"),
        ("model", {"type": "Unigram", "vocab": []}, "model.vocab is []"),
    ],
)
def test_unsupported_components_are_rejected(tmp_path, spiece, key, value, message):
    path = tmp_path / "a.json"
    path.write_text(json.dumps({**json.loads(make_unigram_tokenizer(spiece).to_str()), key: value}))
    error = run_program("tokenize", path, "--text", "a", status=2).stderr
    assert message in error
    assert "a.json" in error


def test_invalid_model_files_are_rejected(tmp_path, spiece):
    path = tmp_path / "spiece.model"
    for content in (b"", spiece[:1000], spiece[:-9], b"version https://git-lfs.github.com/spec/v1"):
        path.write_bytes(content)
        assert (
            "not a SentencePiece model" in run_program("tokenize", path, input="", status=2).stderr
        )
    path.write_bytes(spiece)
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "PegasusTokenizer"}')
    assert "PegasusTokenizer" in run_program("tokenize", tmp_path, input="", status=2).stderr


@pytest.mark.parametrize(
    ("style", "tokens", "pair"),
    [
        ("t5", {0: "<pad>", 1: "</s>", 2: "<unk>", 500: "<extra_id_99>", 599: "<extra_id_0>"}, [1]),
        ("albert", dict(enumerate(["<pad>", "<unk>", "[CLS]", "[SEP]", "[MASK]"])), [2, 3]),
        ("decoder", {0: "<|endoftext|>"}, []),
    ],
)
def test_training(tmp_path, style, tokens, pair):
    bengali = "আমি বাংলায় গান গাই।"
    (tmp_path / "a.txt").write_text(PROSE * 5 + bengali * 9)
    directory = tmp_path / "new"
    settings = ["--size", 600, "--style", style]
    run_program("train-tokenizer", directory, tmp_path / "a.txt", *settings)
    oracle = AutoTokenizer.from_pretrained(directory)
    assert len(oracle) == 600
    assert oracle.convert_ids_to_tokens(list(tokens)) == list(tokens.values())
    assert oracle("").input_ids == pair
    assert len(encode_text(directory, PROSE)) < len(PROSE) / 2.5
    assert oracle.decode(encode_text(directory, bengali)) == unicodedata.normalize("NFKC", bengali)
    text = make_edge_case_text(5, tokens.values())
    assert encode_text(directory, text, "--special-tokens") == encode_with_oracle(oracle, text)
    assert_saves_and_splits(directory, tmp_path / "saved", text)
    if style == "decoder":
        decoded = run_program(
            "tokenize", directory, "--decode", "--json", input=str(encode_text(directory, text))
        )
        assert json.loads(decoded.stdout)["text"] == text

    # Neither the file format nor the chunking changes the result.
    (tmp_path / "a.jsonl").write_text(json.dumps({"a": PROSE * 5 + bengali * 9, "b": None}))
    fields = ["--field", "a", "--field", "b"]
    run_program("train-tokenizer", tmp_path / "same", *fields, tmp_path / "a.jsonl", *settings)
    assert (tmp_path / "same/tokenizer.json").read_text() == (
        directory / "tokenizer.json"
    ).read_text()


def test_training_errors(tmp_path):
    def train(text, *arguments, status=2):
        (tmp_path / "a.txt").write_text(text)
        command = ["train-tokenizer", tmp_path / "new", tmp_path / "a.txt", *arguments]
        return run_program(*command, status=status).stderr

    assert "no text" in train(" \n", "--style", "t5")
    assert "from 359 to" in train("a", "--style", "t5", "--size", 300)
    chinese = " ".join(map(chr, range(0x4E00, 0x5200)))
    assert "raise the size" in train(chinese, "--style", "t5", "--size", 400)
    assert "too small for 32,000" in train("a", status=0)
    assert "already contains a tokenizer" in train("b")
