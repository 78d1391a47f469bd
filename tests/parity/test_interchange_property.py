"""Random configs, overrides and tokenizers are rejected by name, or agree with transformers.

TANDEM_PROPERTY_CASES sets the number of seeds for each family.
"""

import json
import os
import random
from functools import cache

import pytest
import torch
import transformers
from families import AUTO_CLASSES, make_loss_function, make_sequences
from gradients import compute_tandem_gradients
from runs import compute_mean_loss
from tokenization import train_bpe_tokenizer

CASE_COUNT = int(os.environ.get("TANDEM_PROPERTY_CASES", "3"))
TEXT = "the cafe\u0301 sees   12\n\n345 <s>balls"
ROPE_SECTIONS = [
    None,
    {},
    {"rope_type": "default", "rope_theta": 70.0},
    {"type": "linear", "factor": 3},
    {"rope_type": "linear"},
    {"rope_type": "dynamic", "factor": 2.0},
    {"rope_type": "yarn", "factor": 4.0, "beta_fast": 4, "rope_theta": 90.0},
    {"rope_type": "yarn", "original_max_position_embeddings": 16, "truncate": False},
    {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 32},
]
# For each family: entries that every config has, and the values that the others are sampled from.
LLAMA = (
    {"hidden_size": 24, "intermediate_size": 20, "num_hidden_layers": 2, "num_attention_heads": 4}
    | {"max_position_embeddings": 128, "initializer_range": 0.3},
    {
        "num_key_value_heads": [None, 1, 2],
        "num_hidden_layers": [1, 3],
        "num_attention_heads": [2, 6, 5],
        "head_dim": [None, 8],
        "hidden_act": ["gelu", "relu", "gelu_new"],
        "rms_norm_eps": [1, 1e-2, None],
        "attention_bias": [True, None],
        "mlp_bias": [True],
        "tie_word_embeddings": [True, False],
        "rope_theta": [30, 200.0],
        "rope_scaling": ROPE_SECTIONS,
        "rope_parameters": ROPE_SECTIONS,
        "original_max_position_embeddings": [8],
        "layer_types": [["full_attention"] * 2],
        "pad_token_id": [0, 99999],
        "is_causal": [True, True, False],
    },
)
GPT_SIZES = {"n_embd": 24, "n_head": 2, "n_layer": 2, "n_positions": 128, "initializer_range": 0.3}
GPT_CHOICES = {
    "n_layer": [1, 3],
    "num_hidden_layers": [1, 3],
    "n_head": [3],
    "num_attention_heads": [4],
    "hidden_size": [48],
    "n_inner": [None, 20],
    "activation_function": ["relu", "gelu", "silu"],
    "layer_norm_epsilon": [1, 1e-2],
    "tie_word_embeddings": [True, False, None],
}
SCALES = {"scale_attn_weights": [False], "scale_attn_by_inverse_layer_idx": [True]}
FAMILIES = {
    "llama": LLAMA,
    "qwen2": LLAMA,
    "qwen3": LLAMA,
    "gpt2": (GPT_SIZES, GPT_CHOICES | SCALES),
    "gptj": (GPT_SIZES | {"rotary_dim": 4}, GPT_CHOICES | {"rotary_dim": [2, 6]}),
    "t5": (
        {"d_model": 24, "d_kv": 6, "num_heads": 2, "d_ff": 20, "num_layers": 2},
        {
            "num_layers": [1],
            "num_hidden_layers": [1, 3],
            "num_decoder_layers": [None, 1],
            "head_dim": [4],
            "feed_forward_proj": ["gated-gelu", "gated-silu", "gelu"],
            "dense_act_fn": ["relu"],
            "is_gated_act": [False],
            "tie_word_embeddings": [True, False],
            "scale_decoder_outputs": [True, False],
            "initializer_factor": [1],
            "relative_attention_num_buckets": [8],
            "relative_attention_max_distance": [20],
        },
    ),
    "albert": (
        {"embedding_size": 8, "hidden_size": 24, "num_attention_heads": 2, "intermediate_size": 20}
        | {"num_hidden_layers": 2, "initializer_range": 0.3},
        {
            "num_hidden_layers": [3],
            "num_hidden_groups": [2],
            "inner_group_num": [2, None],
            "hidden_act": ["relu", "gelu"],
            "layer_norm_eps": [1, 1e-2],
            "tie_word_embeddings": [True, False],
            "is_causal": [False, True],
        },
    ),
}
TOKENIZER_CHOICES = {
    "tokenizer_class": ["PreTrainedTokenizerFast", "GPT2TokenizerFast", "Qwen2Tokenizer"],
    "add_bos_token": [True, False],
    "add_prefix_space": [True, False],
    "bos_token": ["<s>"],
    "pad_token": ["<pad>"],
    "additional_special_tokens": [["sees"]],
    "added_tokens_decoder": [{}],
}


def sample_entries(generator, choices, probability):
    return {
        key: generator.choice(values)
        for key, values in choices.items()
        if generator.random() < probability
    }


@cache
def get_tokenizer_json(kind):
    return train_bpe_tokenizer(kind).to_str()


def assert_override_applies(config, key, value):
    if value is None or value == {} or key == "original_max_position_embeddings":
        return
    if key.startswith("rope_"):
        expected = {key: value} if key == "rope_theta" else value
        assert {name: config.rope_parameters[name] for name in expected} == expected
    elif key != "tie_word_embeddings" or config.model_type != "t5":
        assert getattr(config, key) == value


@pytest.mark.parametrize("seed", range(CASE_COUNT))
@pytest.mark.parametrize("family", FAMILIES)
def test_a_random_model_is_rejected_by_name_or_agrees_with_transformers(training_run, family, seed):
    generator, source = random.Random(f"{family} {seed}"), training_run.directory / "source"
    sizes, choices = FAMILIES[family]
    config = {"model_type": family, "vocab_size": 1700, **sizes}
    config |= sample_entries(generator, choices, 0.3)
    overrides = sample_entries(generator, choices, 0.08)
    source.mkdir()
    (source / "config.json").write_text(json.dumps(config))
    arguments = [f"model.set.{key}='{json.dumps(value)}'" for key, value in overrides.items()]
    is_causal, settings = family not in ("t5", "albert"), {}
    if is_causal:
        kinds = ["qwen", "llama3", "smollm"]
        (source / "tokenizer.json").write_text(get_tokenizer_json(generator.choice(kinds)))
        settings = {"eos_token": "<|endoftext|>"} | sample_entries(
            generator, TOKENIZER_CHOICES, 0.4
        )
        (source / "tokenizer_config.json").write_text(json.dumps(settings))
        training_run.corpus.write_text(json.dumps({"text": TEXT}))
        arguments.append("data={holdout: 0, length: 128, parse_special_tokens: true}")
    else:
        arguments.append("tokenizer=bytes")
    print(config, overrides, settings)

    arguments += [f"model={{config: {source}, dropout: 0}}", "optimizer.lr=0"]
    completed = training_run.train(
        *arguments, "train={steps: 1, batch: 1, precision: fp32}", status=None
    )
    if completed.returncode != 0:
        message = completed.stderr.splitlines()[-1].replace(str(training_run.directory), "")
        print("rejected:", message)
        assert completed.returncode == 2
        assert any(key in message for key in [*choices, *settings]), message
        return

    exported = training_run.output / "model"
    auto_class = AUTO_CLASSES.get(family, transformers.AutoModelForCausalLM)
    model, report = auto_class.from_pretrained(exported, output_loading_info=True)
    assert not any(report.values()), report
    for key, value in overrides.items():
        assert_override_applies(model.config, key, value)
    with torch.no_grad():
        if is_causal:
            tokenizer = transformers.AutoTokenizer.from_pretrained(exported)
            ids = tokenizer.encode(TEXT)
            # The source's own config need not be valid in transformers.
            source_config = transformers.AutoConfig.for_model(family)
            source_tokenizer = transformers.AutoTokenizer.from_pretrained(
                source, config=source_config
            )
            assert ids == source_tokenizer.encode(TEXT)
            actual = training_run.read_metrics()[0]["loss"]
            expected = compute_mean_loss(model.eval(), [[*ids, tokenizer.eos_token_id]])
        else:
            sequences = make_sequences(family, lengths=[[17]])
            actual = compute_tandem_gradients(exported, sequences, "fp32", training_run.directory)[
                0
            ]["tokens"]
            expected = make_loss_function(sequences, family, {})(model.eval())["tokens"]
    assert actual == pytest.approx(expected.item(), rel=2e-5)
