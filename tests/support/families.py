"""Small configs, inputs and transformers models for each model family."""

import json
import random

import torch
import transformers
from gradients import make_causal_example
from reference_models import LeanAlbert, MeshGptJ
from runs import EOS_TOKEN_ID

VOCAB_SIZE = 371
GPTJ = {"n_embd": 42, "n_head": 3, "n_layer": 3, "n_positions": 301, "rotary_dim": 6}
T5 = {"d_model": 39, "d_kv": 11, "num_heads": 3, "d_ff": 71, "num_layers": 2}
ALBERT = {
    "embedding_size": 19,
    "hidden_size": 42,
    "num_attention_heads": 3,
    "intermediate_size": 71,
    "num_hidden_layers": 3,
    "max_position_embeddings": 301,
}
LLAMA = {"hidden_size": 60, "intermediate_size": 71, "num_hidden_layers": 2}
LLAMA |= {"num_attention_heads": 6, "num_key_value_heads": 2, "max_position_embeddings": 400}
SIZES = {"gptj": GPTJ, "t5": T5, "albert": ALBERT, "lean_albert": ALBERT}
SIZES |= {"llama": LLAMA, "qwen2": LLAMA, "qwen3": LLAMA | {"head_dim": 14}}
LENGTHS = ((301, 2), (17, 50, 1))  # of the examples in each sequence
AUTO_CLASSES = {
    **dict.fromkeys(["gptj", "llama", "qwen2", "qwen3"], transformers.AutoModelForCausalLM),
    "t5": transformers.AutoModelForSeq2SeqLM,
    "albert": transformers.AutoModelForPreTraining,
}
# Three heads and odd sizes, so that tensor-parallel shards differ in size.
UNEVEN_CONFIGS = {
    "gpt2": "{model_type: gpt2, n_embd: 48, n_head: 3, n_layer: 2, n_inner: 71}",
    "gptj": "{model_type: gptj, n_embd: 48, n_head: 3, n_layer: 2, block: gated,"
    " position_embedding: t5, z_loss: 0.01}",
    "t5": "{model_type: t5, d_model: 39, d_kv: 11, num_heads: 3, d_ff: 71, num_layers: 2,"
    " feed_forward_proj: gated-gelu}",
    "albert": "{model_type: albert, embedding_size: 19, hidden_size: 48, num_attention_heads: 3,"
    " intermediate_size: 71, num_hidden_layers: 2}",
}
UNEVEN_CONFIGS["qwen3"] = (
    "{model_type: qwen3, hidden_size: 40, num_attention_heads: 6, num_key_value_heads: 3,"
    " head_dim: 8, intermediate_size: 71, num_hidden_layers: 2, attention_bias: true}"
)
UNEVEN_CONFIGS["lean_albert"] = UNEVEN_CONFIGS["albert"].replace("albert", "lean_albert")
DALLE_CONFIG = {
    **{"model_type": "dalle", "vocab_size": 301, "text_length": 9},
    **{"image_side": 19, "image_codes": 77, "num_hidden_layers": 7},
    **{"hidden_size": 44, "num_attention_heads": 3, "head_dim": 20},
    **{"attention_cycle": "row column full row", "last_attention": "corner"},
}


def make_sequences(family, vocab_size=VOCAB_SIZE, lengths=LENGTHS):
    rng = random.Random(0)

    def sample_ids(count):
        return rng.choices(range(5, vocab_size), k=count)

    def make_example(length):
        if family == "t5":
            return {
                **make_causal_example([0, *sample_ids(rng.choice([1, 9, 150]))]),
                "source": sample_ids(length),
            }
        if "albert" not in family:
            return make_causal_example(sample_ids(length + 1))
        return {
            "inputs": sample_ids(length),
            "targets": [id if i % 3 == 0 else -1 for i, id in enumerate(sample_ids(length))],
            "types": [int(2 * i > length) for i in range(length)],
            "labels": [-1 if length == 2 else length % 2],
        }

    return [[make_example(length) for length in sequence] for sequence in lengths]


def compute_example_logits(model, example):
    """Returns the token logits, and the sentence-order logits or None."""
    tensors = {key: torch.tensor(ids, device=model.device) for key, ids in example.items()}
    if isinstance(model, MeshGptJ):
        return model(tensors["inputs"]), None
    if isinstance(model, LeanAlbert):
        return model(tensors["inputs"], tensors["types"])
    if "types" in tensors:
        result = model(tensors["inputs"][None], token_type_ids=tensors["types"][None])
        return result.prediction_logits[0], result.sop_logits
    if "source" in tensors:
        return model(tensors["source"][None], decoder_input_ids=tensors["inputs"][None]).logits[
            0
        ], None
    return model(tensors["inputs"][None]).logits[0], None


def make_loss_function(sequences, family, settings):
    def compute_cross_entropies(logits, targets):
        targets = torch.tensor(targets, device=logits.device)
        loss_mask = targets >= 0
        return torch.nn.functional.cross_entropy(
            logits[loss_mask].double(), targets[loss_mask], reduction="none"
        )

    def compute_losses(model):
        values = {"tokens": [], "order_loss": [], "z_loss": [], "last_loss": []}
        for sequence in sequences:
            for example in sequence:
                logits, order_logits = compute_example_logits(model, example)
                values["tokens"].append(compute_cross_entropies(logits, example["targets"]))
                if order_logits is not None:
                    values["order_loss"].append(
                        compute_cross_entropies(order_logits, example["labels"])
                    )
                if "z_loss" in settings:
                    max_logits = logits.double().max(-1, keepdim=True).values
                    max_logits = (
                        max_logits if settings.get("block") == "gated" else max_logits.detach()
                    )
                    z = (logits - max_logits).logsumexp(-1)
                    values["z_loss"].append(settings["z_loss"] * z**2)
            if family == "gptj":
                values["last_loss"].append(values["tokens"][-1][-1:])
        return {name: torch.cat(parts).mean() for name, parts in values.items() if parts}

    return compute_losses


def save_transformers_model(directory, family, settings):
    """Saves a model with noise on every weight, so that no initial 0 or 1 can hide an error."""
    torch.manual_seed(0)
    tokens = {"vocab_size": VOCAB_SIZE, "bos_token_id": EOS_TOKEN_ID, "eos_token_id": EOS_TOKEN_ID}
    if family == "t5":
        tokens["decoder_start_token_id"] = 0
    config = transformers.AutoConfig.for_model(family, **{**SIZES[family], **tokens, **settings})
    model = AUTO_CLASSES[family].from_config(config)
    if family == "t5" and not config.scale_decoder_outputs:
        model.lm_head.weight = torch.nn.Parameter(torch.zeros_like(model.shared.weight))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    model.save_pretrained(directory)
    return model.eval()


def configure_dalle(training_run, **changes):
    """Writes a small DALL-E's config and data, and returns its recipe overrides."""
    config = (
        DALLE_CONFIG
        | {"image_side": 4, "last_attention": "window", "num_hidden_layers": 6}
        | changes
    )
    training_run.config.write_text(json.dumps(config))
    records = [
        {"caption": "abc" + "d" * (i % 5), "code": [i % 5 * 9 + j for j in range(16)]}
        for i in range(60)
    ]
    training_run.corpus.write_text("".join(json.dumps(record) + "\n" for record in records))
    return ["tokenizer=bytes", "data.length=auto", "train={batch: 6, precision: fp32}"]
