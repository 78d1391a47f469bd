"""The workloads of the GPU benchmark."""

from dataclasses import dataclass
from typing import Any

GELU = "gelu_pytorch_tanh"
NO_DROPOUT = {"embd_pdrop": 0.0, "attn_pdrop": 0.0, "resid_pdrop": 0.0}
GPT2 = {"model_type": "gpt2", "vocab_size": 50304, "activation_function": GELU, **NO_DROPOUT}
GPTJ = GPT2 | {"model_type": "gptj", "n_layer": 8, "n_embd": 2048, "n_head": 8, "rotary_dim": 64}
T5 = {
    "model_type": "t5",
    "vocab_size": 32128,
    "decoder_start_token_id": 0,
    "dropout_rate": 0.0,
    "d_model": 768,
    "d_ff": 3072,
    "num_layers": 12,
    "num_heads": 12,
}
ALBERT = {
    "model_type": "albert",
    "vocab_size": 30000,
    "hidden_act": GELU,
    "hidden_size": 768,
    "num_attention_heads": 12,
    "intermediate_size": 3072,
}


def make_decoder_config(model_type: str, *sizes: int) -> dict[str, Any]:
    keys = [
        "vocab_size",
        "hidden_size",
        "intermediate_size",
        "num_hidden_layers",
        "num_attention_heads",
        "num_key_value_heads",
        "head_dim",
    ]
    common = {
        "model_type": model_type,
        "tie_word_embeddings": True,
        "max_position_embeddings": 8192,
    }
    return dict(zip(keys, sizes, strict=True)) | common


@dataclass
class Workload:
    config: dict[str, Any]
    batch_size: int
    sequence_length: int
    packed_documents: bool = False  # of 30 to 1,500 tokens; the baseline has none
    lora_rank: int = 0
    accumulation_steps: int = 1


QWEN_500M = make_decoder_config("qwen2", 151936, 896, 4864, 24, 14, 2, 64)
QWEN_1500M = make_decoder_config("qwen2", 151936, 1536, 8960, 28, 12, 2, 128)
QWEN3_600M = make_decoder_config("qwen3", 151936, 1024, 3072, 28, 16, 8, 128)
WORKLOADS = {
    "gpt2": Workload(GPT2, 64, 1024),
    "gpt2-packed": Workload(GPT2, 64, 1024, packed_documents=True),
    "gpt2-dropout": Workload(GPT2 | dict.fromkeys(NO_DROPOUT, 0.1), 64, 1024),
    "gpt2-batch2": Workload(GPT2, 2, 1024),
    "gptj-600m": Workload(GPTJ, 8, 2048),
    "t5-base": Workload(T5, 64, 512),
    "albert-base": Workload(ALBERT, 64, 512),
    "smollm2-135m": Workload(
        make_decoder_config("llama", 49152, 576, 1536, 30, 9, 3, 64), 32, 1024
    ),
    "qwen2.5-0.5b": Workload(QWEN_500M, 32, 1024, accumulation_steps=2),
    "qwen2.5-1.5b": Workload(QWEN_1500M, 16, 1024, accumulation_steps=2),
    "qwen3-0.6b-lora": Workload(QWEN3_600M, 8, 2048, lora_rank=16),
}
