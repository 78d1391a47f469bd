"""The baselines of bench/environment.yml. Arguments: FUNCTION JSON_ARGUMENTS"""

import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import gigatoken
import numpy as np
import tiktoken
import tiktoken.load
import tokenizers

# GPT-2's pre-tokenization pattern, in tiktoken's faster form.
SPLIT_PATTERN = r"'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++$|\s+(?!\S)|\s"


def time_tokenizers(source: str, corpus: str, repeat_count: int) -> dict[str, float]:
    """Returns each library's minimum seconds to load its tokenizer, read `corpus` and encode it."""
    merges, vocabulary, tokenizer_json = (
        f"{source}/{name}" for name in ("merges.txt", "vocab.json", "tokenizer.json")
    )

    def encode_with_tiktoken(texts: list[str]) -> Any:
        ranks = tiktoken.load.data_gym_to_mergeable_bpe_ranks(merges, vocabulary)
        encoding = tiktoken.Encoding(
            "gpt2", pat_str=SPLIT_PATTERN, mergeable_ranks=ranks, special_tokens={}
        )
        return encoding.encode_ordinary_batch(texts, num_threads=len(os.sched_getaffinity(0)))

    def time_encoding(encode: Callable[[list[str]], Any]) -> float:
        start = time.perf_counter()
        with Path(corpus).open() as lines:
            encode([json.loads(line)["text"] for line in lines])
        return time.perf_counter() - start

    encoders: dict[str, Callable[[list[str]], Any]] = {
        "tiktoken": encode_with_tiktoken,
        "tokenizers": lambda texts: (
            tokenizers.Tokenizer.from_file(tokenizer_json).compile().encode_batch(texts)  # type: ignore[attr-defined]
        ),
        "gigatoken": lambda texts: gigatoken.Tokenizer(tokenizer_json).encode_batch(texts),
    }
    return {
        name: min(time_encoding(encoder) for _ in range(repeat_count))
        for name, encoder in encoders.items()
    }


def write_gguf(path: str) -> None:
    """GPT-2 124M's shape for llama.cpp, with random weights in bfloat16."""
    hidden_size, layers, vocab_size = 768, 12, 50257
    writer = gguf.GGUFWriter(path, "gpt2")
    writer.add_context_length(1024)
    writer.add_embedding_length(hidden_size)
    writer.add_feed_forward_length(4 * hidden_size)
    writer.add_block_count(layers)
    writer.add_head_count(12)
    writer.add_layer_norm_eps(1e-5)
    writer.add_vocab_size(vocab_size)
    writer.add_tokenizer_model("none")

    def add_tensor(name: str, *shape: int) -> None:
        values = np.random.default_rng(0).normal(0, 0.02, shape).astype(np.float32)
        is_bf16 = len(shape) == 2 and name != "position_embd.weight"
        dtype = gguf.GGMLQuantizationType.BF16 if is_bf16 else gguf.GGMLQuantizationType.F32
        writer.add_tensor(name, gguf.quantize(values, dtype), raw_dtype=dtype)

    add_tensor("token_embd.weight", vocab_size, hidden_size)
    add_tensor("position_embd.weight", 1024, hidden_size)
    block = {
        "attn_norm": [hidden_size],
        "attn_qkv": [3 * hidden_size, hidden_size],
        "attn_output": [hidden_size, hidden_size],
    }
    block |= {
        "ffn_norm": [hidden_size],
        "ffn_up": [4 * hidden_size, hidden_size],
        "ffn_down": [hidden_size, 4 * hidden_size],
    }
    shapes = {f"blk.{i}.{name}": shape for i in range(layers) for name, shape in block.items()}
    for name, shape in (shapes | {"output_norm": [hidden_size]}).items():
        add_tensor(f"{name}.weight", *shape)
        add_tensor(f"{name}.bias", shape[0])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    print("\nresult", json.dumps(globals()[sys.argv[1]](**json.loads(sys.argv[2]))))
