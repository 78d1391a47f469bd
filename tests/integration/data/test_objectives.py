"""Each objective's sequences, from `tandem prepare`, against reference implementations."""

import json
import random
import re
from itertools import accumulate, groupby, pairwise

import pytest
import regex
from program import run_program
from rake_nltk import Rake

EOS_TOKEN_ID = 256  # of the `bytes` tokenizer; the objective's special tokens follow it
MODELS = {
    "gpt2": {"n_embd": 8, "n_head": 1, "n_layer": 1, "n_positions": 1 << 14},
    "t5": {"d_model": 8, "d_kv": 8, "d_ff": 8, "num_heads": 1, "num_layers": 1},
    "albert": {"embedding_size": 8, "hidden_size": 8, "num_attention_heads": 1},
}


@pytest.fixture
def prepare(tmp_path):
    def run(family, train, *flags, tokenizer="bytes", vocab_size=257, **data):
        config = {"model_type": family, "vocab_size": vocab_size, **MODELS[family]}
        (tmp_path / "config.json").write_text(json.dumps(config))
        if isinstance(train, list):
            (tmp_path / "a.jsonl").write_text("".join(json.dumps(item) + "\n" for item in train))
            train = "a.jsonl"
        recipe = {
            "model": {"config": "config.json"},
            "tokenizer": str(tokenizer),
            "data": {"train": str(train), "holdout": 0, "shuffle": False, **data},
        }
        (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
        completed = run_program("prepare", "recipe.yaml", "--show", 10**6, *flags, cwd=tmp_path)
        return [line for line in completed.stdout.split("\n") if line]

    return run


def split_segments(lines, key):
    """Returns the field `key` of each sequence, split into segments."""
    sizes = "source_segments" if key == "source" else "segments"
    sequences = map(json.loads, lines)
    return [
        sequence[key][a:b]
        for sequence in sequences
        for a, b in pairwise([0, *accumulate(sequence[sizes])])
    ]


@pytest.mark.parametrize(
    ("family", "objective", "record", "expected_pattern"),
    [
        ("gpt2", "completion", {"prompt": "2+2=", "completion": "4"}, r"2\+2=⟦4<.endoftext.>⟧"),
        ("t5", "pairs", {"input": "ja", "target": "yes"}, "ja<.endoftext.> → ⟦yes<.endoftext.>⟧"),
        ("t5", "span_corruption", {"text": "ab"}, "a<extra_id_0><.*> → ⟦<extra_id_0>b<.*>⟧"),
        ("albert", "masked", {"text": "ab"}, r"\[CLS]⟦.*→ab⟧\[SEP]"),
        ("albert", "masked", {"text": "a! b!"}, r"\[CLS].*\[SEP].*\[SEP] ⟦(swapped|in order)⟧"),
    ],
)
def test_sequences_are_shown(prepare, family, objective, record, expected_pattern):
    line = prepare(family, [record], objective=objective)[-1]
    assert "⟪" in line
    assert re.fullmatch("  " + expected_pattern, re.sub("[⟪⟫]", "", line))


# NLTK's stopwords that can occur in the stories, where `n't` joins the preceding word.
STOPWORDS = {
    "once",
    "the",
    "then",
    "a",
    "an",
    "of",
    "was",
    "wasn",
    "i",
    "in",
    "s",
    "t",
    "do",
    "don",
}
WORDS = ["red", "Fox", "ÉTÉ", "moon", "old_man", "42", "river", "stone", "n't", "'s", "日本"]
PUNCTUATION = [
    ".",
    ",",
    "?",
    "!",
    "...",
    "?!",
    "``",
    "''",
    '"',
    "'",
    "“",
    ".”",
    "-",
    "--",
    ";",
    "<newline>",
]


def make_random_story(rng):
    pool = [*sorted(STOPWORDS), *WORDS * 2, *PUNCTUATION, ""]
    parts = [" ".join(rng.choices(pool, k=rng.randint(1, 300) // size)) for size in (1, 9, 2, 1)]
    breaks = [" <newline>" * rng.randint(2, 3) + " " for _ in parts]
    return "Once " + "".join(part + gap for part, gap in zip(parts, breaks, strict=True)) + "end"


def split_paragraphs(story):
    pieces = [piece.strip() for piece in re.split("(?: <newline>){2,}", story)]
    paragraphs = pieces[:1]
    for piece in pieces[1:]:
        if len(piece) < 114 or piece[0] in "\"'`“”‘’":
            paragraphs[-1] += " <newline> " + piece
        else:
            paragraphs.append(piece)
    steps = [("<newline>", "\n"), ("``|''", '"'), (" +", " "), (" (?=['.,:?!;])", "")]
    for pattern, replacement in [*steps, ('" ([^"]*) "', r'"\1"'), (" n't", "n't")]:
        paragraphs = [re.sub(pattern, replacement, paragraph) for paragraph in paragraphs]
    return paragraphs


def extract_keywords(paragraph):
    split_sentences = regex.compile(r"""(?<=[.!?]["')\]}\u201d\u2019]*)\s""").split
    rake = Rake(
        STOPWORDS, max_length=4, include_repeated_phrases=False, sentence_tokenizer=split_sentences
    )
    rake.extract_keywords_from_text(paragraph)
    best = rake.get_ranked_phrases()[: min(5, max(2, int(len(paragraph) / 228 + 1.5)))]
    keywords = [re.sub(" (?=['.,:?!;])", "", phrase.strip("'.,:?!;\" ")) for phrase in best]
    return [keyword for keyword in keywords if keyword]


@pytest.mark.parametrize("kind", ["b0", "b1", "m"])
def test_writing_prompts_have_the_outlines_of_rake_nltk(prepare, tmp_path, kind):
    rng = random.Random(0)
    stories = [make_random_story(rng) for _ in range(60)]
    (tmp_path / "train.wp_source").write_text("[ WP ] A fox [ and more ] .\n" * len(stories))
    (tmp_path / "train.wp_target").write_text("\n".join(stories))
    sequences = prepare("gpt2", ".", "--json", objective="story", story=kind, length=1 << 14)

    markers = dict(zip(range(EOS_TOKEN_ID, EOS_TOKEN_ID + 5), b"\0\1\2\3\4", strict=True))
    end, _, outline_start, separator, outline_end = map(chr, markers.values())
    assert {ids[0] for ids in split_segments(sequences, "inputs")} == {EOS_TOKEN_ID + 1}
    for story, ids in zip(stories, split_segments(sequences, "targets"), strict=True):
        paragraphs = split_paragraphs(story)
        outline = [extract_keywords(paragraph) for paragraph in paragraphs]
        if kind == "m":
            heads = [outline_start + separator.join(keywords) + outline_end for keywords in outline]
            heads[0] += end
            expected = "".join(map(str.__add__, heads, paragraphs))
        else:
            head = (
                outline_start
                + separator.join(word for words in outline for word in words)
                + outline_end
            )
            expected = (head if kind == "b1" else "") + end + "\n\n".join(paragraphs)
        assert bytes(markers.get(item, item) for item in ids).decode() == "." + expected + end


def test_span_corruption_uses_t5_sentinels(prepare, t5):
    from transformers import AutoTokenizer

    rng = random.Random(0)
    texts = [" ".join(rng.choices(WORDS[:8], k=rng.randint(1, 200))) for _ in range(30)]
    sequences = prepare(
        "t5",
        [{"text": text} for text in texts],
        "--json",
        tokenizer=t5,
        vocab_size=32128,
        length=128,
        isolate_documents=False,
    )
    tokenizer = AutoTokenizer.from_pretrained(t5)
    ids = [item for part in tokenizer(texts, add_special_tokens=False).input_ids for item in part]
    chunks = [ids[start : start + 141] for start in range(0, len(ids), 141)]
    examples = zip(
        chunks, *(split_segments(sequences, key) for key in ("source", "targets")), strict=True
    )
    for chunk, source, target in examples:
        masked_count = round(0.15 * len(chunk))
        sentinels = [32099 - span for span in range(max(1, round(masked_count / 3)))]
        assert source.pop() == target.pop() == tokenizer.eos_token_id
        assert len(target) == masked_count + len(sentinels)
        runs = [list(run) for _, run in groupby(target, sentinels.__contains__)]
        assert runs[::2] == [[sentinel] for sentinel in sentinels]
        spans = dict(zip(sentinels, runs[1::2], strict=True))
        assert [item for token in source for item in spans.get(token, [token])] == chunk


def test_a_prompt_and_its_completion_have_the_ids_of_the_joined_text(prepare, t5):
    from transformers import AutoTokenizer

    pairs = [("Answer:", " yes"), ("Answer: ", "yes"), ("It is", ", I think")]
    records = [{"prompt": prompt, "completion": completion} for prompt, completion in pairs]
    sequences = prepare(
        "gpt2", records, "--json", tokenizer=t5, vocab_size=32128, objective="completion"
    )
    tokenizer = AutoTokenizer.from_pretrained(t5)
    for (prompt, completion), targets in zip(
        pairs, split_segments(sequences, "targets"), strict=True
    ):
        size = len(tokenizer.encode(prompt.strip(), add_special_tokens=False))
        assert targets == [-1] * (size - 1) + tokenizer.encode(prompt + completion)[size:]


SENTENCES = [
    "আমি বাংলায় গান গাই।",
    "ক্ষুদ্র ক্ষুদ্র বালুকণা, বিন্দু বিন্দু জল।",
    "هَلْ تَتَكَلَّمُ الْعَرَبِيَّةَ؟",
    "Unbelievable, she thought.",
    "我们都喜欢音乐。",
    "Съешь ещё этих булок!",
]


def test_masking_respects_word_and_sentence_boundaries_with_byte_fallback(prepare, tmp_path):
    import sentencepiece

    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(SENTENCES[::2] * 9),
        model_prefix=tmp_path / "spiece",
        vocab_size=310,
        hard_vocab_limit=False,
        byte_fallback=True,
        normalization_rule_name="identity",
        control_symbols=["[CLS]", "[SEP]", "[MASK]"],
        minloglevel=2,
    )
    model = tmp_path / "spiece.model"
    processor = sentencepiece.SentencePieceProcessor(model_file=str(model))
    text = " ".join(random.Random(0).choices(SENTENCES, k=400))
    sequences = prepare(
        "albert", [{"text": text}], "--json", tokenizer=model, vocab_size=310, length=300
    )

    def get_token_bytes(token):
        piece = processor.id_to_piece(token)
        return (
            bytes.fromhex(piece[3:5])
            if processor.is_byte(token)
            else piece.replace("▁", " ").encode()
        )

    labels = [label for sequence in sequences for label in json.loads(sequence)["labels"]]
    reconstructed, masked = "", 0
    columns = [split_segments(sequences, key) for key in ("inputs", "targets", "types")]
    for label, *example_columns in zip(labels, *columns, strict=True):
        tokens = list(zip(*example_columns, strict=True))[1:]
        halves = [list(half)[:-1] for _, half in groupby(tokens, lambda token: token[2])]
        for half in halves[::-1] if label == 1 else halves:
            runs = [
                b"".join(
                    get_token_bytes(target if is_target else token) for token, target, _ in run
                )
                for is_target, run in groupby(half, lambda token: token[1] >= 0)
            ]
            decoded = b"".join(runs).decode()
            assert decoded.endswith(tuple(SENTENCES))
            words = regex.findall(r" ?(?:\p{Han}|[\w--\p{Han}]+|\S)", decoded, flags=regex.V1)
            boundaries = set(accumulate(len(run) for run in runs))
            assert boundaries <= set(accumulate(len(word.encode()) for word in words))
            reconstructed += decoded
            masked += len(runs) // 2
    assert reconstructed == " " + text
    assert masked > 100
    assert {0, 1} <= set(labels)
