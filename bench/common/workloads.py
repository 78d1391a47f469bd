"""The model configs and batch shapes of the training benchmarks."""

from dataclasses import dataclass
from typing import Any

# The same formula as gelu_new in one kernel, which is PyTorch's fastest setting.
GELU = "gelu_pytorch_tanh"
GPT_DROPOUTS = ["embd_pdrop", "attn_pdrop", "resid_pdrop"]


@dataclass
class Workload:
    config: dict[str, Any]
    dropout_keys: list[str]
    cpu_batch: int
    gpu_batch: int
    length: int
    dropouts: tuple[float, ...] = (0.0,)
    special_tokens: int = 0  # the number that the objective adds to the tokenizer


GPT2 = {"model_type": "gpt2", "vocab_size": 50257, "activation_function": GELU}
WORKLOADS = {
    "gpt2": Workload(GPT2, GPT_DROPOUTS, 2, 64, 1024, dropouts=(0.0, 0.1)),
    "gpt2-tiny": Workload(
        {**GPT2, "n_layer": 4, "n_embd": 256, "n_head": 4, "vocab_size": 8192},
        GPT_DROPOUTS,
        *(16, 256, 256),
    ),
    "gptj-small": Workload(
        {"model_type": "gptj", "vocab_size": 50400, "activation_function": GELU}
        | {"n_layer": 8, "n_embd": 512, "n_head": 8, "rotary_dim": 32},
        GPT_DROPOUTS,
        *(1, 16, 2048),
    ),
    "t5-small": Workload(
        {"model_type": "t5", "vocab_size": 32128, "decoder_start_token_id": 0},
        ["dropout_rate"],
        *(8, 64, 512),
        dropouts=(0.0, 0.1),
        special_tokens=100,
    ),
    "albert-base": Workload(
        {"model_type": "albert", "vocab_size": 30000, "hidden_act": GELU}
        | {"hidden_size": 768, "num_attention_heads": 12, "intermediate_size": 3072},
        ["hidden_dropout_prob", "attention_probs_dropout_prob"],
        *(4, 64, 512),
        special_tokens=3,
    ),
    "smollm2": Workload(
        {"model_type": "llama", "vocab_size": 49152, "tie_word_embeddings": True}
        | {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
        | {"num_attention_heads": 9, "num_key_value_heads": 3},
        ["attention_dropout"],
        *(2, 32, 1024),
    ),
}
