"""Test text and small trained tokenizers, and a wrapper for `tandem tokenize`."""

import json
import random

from program import run_program
from tokenizers import (
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

EOS_TOKEN = "<|endoftext|>"
SPACES = " \t\n\r\v\f\x1c\x1f\x85\xa0\u1680\u180e\u2003\u200b\u2028\u202f\u3000\ufeff"
PHRASES = [
    "Hello, world! It's 3.14159; they'll've DON'T 'S ''s",
    "Grüße aus Köln, e\u0301 ½ Ⅷ ² ٣٤",
    "Привет, мир. Γειά σου. שלום مرحبا नमस्ते สวัสดี",
    "你好，世界。こんにちは 안녕하세요",
    "👩‍👩‍👧‍👦 🇩🇪 👍🏽 ❤️ \0 \ufffd",
    "def f(x):\r\n\t\treturn x  # @`[{ \n\n\n",
]
LLAMA_EDGE_CASES = ["12345", " 7", "'LL", "'ſ", "\r\n", ".\n\n", "▁", " ▁ ", "<s>", "e", "\u0301"]


def make_mixed_text(seed, extra=()):
    rng = random.Random(seed)
    pools = [
        SPACES,
        "   \n",
        "'''strevmld",
        PHRASES,
        " ".join(PHRASES).split(),
        [
            chr(rng.choice([rng.randrange(0xD800), rng.randrange(0xE000, 0x33000)]))
            for _ in range(999)
        ],
        [EOS_TOKEN, *extra],
    ]
    return "".join(rng.choice(rng.choice(pools)) for _ in range(8000))


def encode_text(tokenizer, text, *flags):
    return json.loads(run_program("tokenize", tokenizer, "--json", *flags, input=text).stdout)[
        "ids"
    ]


def save_tokenizer(tokenizer, directory):
    tokenizer.save(str(directory / "tokenizer.json"))
    return directory


def train_bpe_tokenizer(kind):
    tokenizer = Tokenizer(models.BPE(ignore_merges=kind == "llama3"))
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=kind == "smollm")
    if kind == "smollm":
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), byte_level])
    elif kind in ("llama3", "qwen"):
        pattern = PRETOKENIZE_REGEX.replace(
            r"|\p{N}|", r"|\p{N}{1,3}|" if kind == "llama3" else r"|\p{N}|"
        )
        split = pre_tokenizers.Split(Regex(pattern), "isolated")
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, byte_level])
    else:
        alphabet = []
        split_words = kind != "llama2, phrases"
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(split=split_words)
    trainer = trainers.BpeTrainer(
        vocab_size=1500,
        special_tokens=[EOS_TOKEN, "<s>"],
        initial_alphabet=alphabet,
        limit_alphabet=256,
        max_token_length=12,
        show_progress=False,
    )
    tokenizer.train_from_iterator([make_mixed_text(0, LLAMA_EDGE_CASES)], trainer)
    file = json.loads(tokenizer.to_str())
    if kind == "llama3":
        del file["model"]["merges"][-300:]  # these tokens then match only entire words
    if not alphabet:
        vocabulary = file["model"]["vocab"]
        vocabulary |= {f"<0x{byte:02X}>": len(vocabulary) + byte for byte in range(256)}
        file["model"]["byte_fallback"] = True
        file["pre_tokenizer"] |= {"split": False, "prepend_scheme": "first"}
    tokenizer = Tokenizer.from_str(json.dumps(file))
    tokenizer.decoder = decoders.ByteLevel() if alphabet else decoders.Metaspace()
    if kind == "qwen":
        tokenizer.normalizer = normalizers.NFC()
    if kind == "llama2, old":
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.Sequence(steps), None
    if "llama" in kind:
        tokenizer.post_processor = processors.TemplateProcessing(
            "<s> $A", special_tokens=[("<s>", 1)]
        )
    return tokenizer
