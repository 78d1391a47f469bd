"""Tandem reads configs, tokenizer files and adapters as transformers and PEFT do."""

import json
import math
import shutil

import peft
import pytest
import torch
import transformers
from families import make_loss_function, make_sequences, save_transformers_model
from gradients import compute_tandem_gradients
from program import run_program
from runs import EOS_TOKEN_ID, load_exported_model
from safetensors.torch import load_file, save_file
from tiny_models import (
    LLAMA_SIZES,
    TEXT,
    assert_same_logits,
    compute_text_loss,
    evaluate_text_loss,
    fine_tune,
    load_model,
    make_llama,
    save_byte_tokenizer,
    save_llama,
    update_json,
)
from tokenization import train_bpe_tokenizer

YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 500.0}
ONE_STEP = ["optimizer.lr=0", "train.steps=1"]


@pytest.mark.parametrize("is_tied", [True, False])
def test_albert_uses_the_decoders_bias_as_transformers_does(tmp_path, is_tied):
    directory = tmp_path / "model"
    save_transformers_model(directory, "albert", {"tie_word_embeddings": is_tied})
    tensors = load_file(directory / "model.safetensors")
    tensors |= {f"predictions.{name}": torch.randn(371) for name in ("bias", "decoder.bias")}
    save_file(tensors, tmp_path / "new", metadata={"format": "pt"})
    (tmp_path / "new").replace(directory / "model.safetensors")
    sequences = make_sequences("albert", lengths=[[17]])
    expected = make_loss_function(sequences, "albert", {})(
        transformers.AlbertForPreTraining.from_pretrained(directory).eval()
    )
    actual, _ = compute_tandem_gradients(directory, sequences, "fp32", tmp_path)
    assert actual["tokens"] == pytest.approx(expected["tokens"].item(), abs=1e-4)


def test_a_saved_t5_1_1_config_starts_at_a_loss_near_uniform(training_run):
    sizes = {"d_model": 128, "d_kv": 8, "num_heads": 2, "d_ff": 32, "num_layers": 1}
    config = transformers.T5Config(vocab_size=357, tie_word_embeddings=False, **sizes)
    config.to_json_file(training_run.config)
    training_run.train("tokenizer=bytes", *ONE_STEP)
    assert training_run.read_metrics()[0]["loss"] < math.log(357) + 1.5


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("rope_theta=77", {"rope_type": "default", "rope_theta": 77.0}),
        ("""rope_scaling='{"rope_type": "yarn", "factor": 4}'""", YARN),
    ],
)
def test_rope_overrides_apply_to_rope_parameters(training_run, override, expected):
    base = save_llama(training_run.directory / "base", rope_parameters={"rope_theta": 500.0})
    training_run.corpus.write_text(json.dumps({"text": TEXT}))
    fine_tune(
        training_run, base, f"model.set.{override}", "data={holdout: 0, length: 64}", *ONE_STEP
    )
    oracle = make_llama(rope_parameters=dict(expected))
    assert training_run.read_metrics()[0]["loss"] == pytest.approx(
        compute_text_loss(oracle), abs=1e-4
    )
    assert_same_logits(load_exported_model(training_run.output / "model"), oracle)


@pytest.mark.parametrize(
    ("override", "name"),
    [
        ("original_max_position_embeddings=16", "original_max_position_embeddings"),
        ("""rope_scaling='{"factor": 2}'""", "factor"),
    ],
)
def test_an_override_without_effect_is_rejected(training_run, override, name):
    base = save_llama(training_run.directory / "base")
    assert name in fine_tune(training_run, base, f"model.set.{override}", status=2).stderr


@pytest.mark.parametrize(
    "entries", [{"original_max_position_embeddings": 16}, {"rope_scaling": {}}], ids=str
)
def test_rope_entries_have_the_precedence_of_transformers(tmp_path, entries):
    base = save_llama(tmp_path / "base", rope_parameters=dict(YARN))
    update_json(base / "config.json", **entries)
    expected = compute_text_loss(load_model(base))
    assert evaluate_text_loss(base, tmp_path) == pytest.approx(expected, abs=1e-5)


def test_a_bidirectional_llama_is_rejected(tmp_path):
    base = save_llama(tmp_path / "base", is_causal=False)
    assert "is_causal is false" in run_program("generate", base, "--prompt=a", status=2).stderr


@pytest.mark.parametrize("model_type", ["qwen2", "qwen3"])
def test_transformers_loads_a_qwen_with_defaults_and_a_new_depth(training_run, model_type):
    config = {"model_type": model_type, "vocab_size": EOS_TOKEN_ID + 1, **LLAMA_SIZES}
    training_run.config.write_text(json.dumps(config | {"layer_types": ["full_attention"] * 2}))
    update_json(training_run.config, remove=["num_key_value_heads"])
    training_run.train("model.set.num_hidden_layers=1", *ONE_STEP)
    assert len(load_exported_model(training_run.output / "model").model.layers) == 1


def test_qwen2_trains_only_on_the_ids_that_auto_tokenizer_returns(training_run):
    training_run.config.write_text(
        json.dumps({"model_type": "qwen2", "vocab_size": 1500, **LLAMA_SIZES})
    )
    train_bpe_tokenizer("smollm").save(str(training_run.directory / "other.json"))
    completed = training_run.train(f"tokenizer={training_run.directory / 'other.json'}", status=2)
    assert "Qwen2Tokenizer" in completed.stderr
    training_run.train("tokenizer=bytes", *ONE_STEP)
    text = "cafe\u0301 12"
    actual = run_program("tokenize", training_run.output / "best", "--json", input=text).stdout
    oracle = transformers.AutoTokenizer.from_pretrained(training_run.output / "model")
    assert json.loads(actual)["ids"] == oracle.encode(text)


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config.json": {"add_bos_token": True, "bos_token": "<s>"}},
        {"tokenizer_config.json": {"add_prefix_space": True}},
        {"tokenizer_config.json": {"tokenizer_class": "GPT2Tokenizer"}},
        {"tokenizer_config.json": {"image_token": "<image>"}},
        {
            "tokenizer_config.json": {"added_tokens_decoder": {}},
            "special_tokens_map.json": {"eos_token": "<s>", "pad_token": "<pad>"},
            "added_tokens.json": {"<image>": 1500},
        },
    ],
    ids=["add_bos_token", "add_prefix_space", "class", "named token", "older files"],
)
def test_tokenizer_files_have_the_precedence_of_transformers(tmp_path, files):
    source = tmp_path / "source"
    make_llama(vocab_size=1504).save_pretrained(source)
    tokenizer = train_bpe_tokenizer("smollm")
    if "add_prefix_space" in files["tokenizer_config.json"]:
        tokenizer.pre_tokenizer = tokenizer.pre_tokenizer[1]
    tokenizer.save(str(source / "tokenizer.json"))
    for name, entries in files.items():
        (source / name).write_text(json.dumps({"eos_token": "<|endoftext|>"} | entries))
    if "added_tokens.json" in files:
        update_json(source / "added_tokens.json", remove=["eos_token"])
    run_program("export", source, tmp_path / "exported")
    actual, expected = (
        transformers.AutoTokenizer.from_pretrained(path) for path in (tmp_path / "exported", source)
    )
    text = "the<image> a   12\n\n3<pad>"
    assert actual.encode(text) == expected.encode(text)
    assert actual.eos_token_id == expected.eos_token_id


def test_additional_chat_templates_are_exported(tmp_path):
    templates = {"default": "{{ messages }}", "tool_use": "{{ tools }}"}
    source = save_llama(tmp_path / "source")
    save_byte_tokenizer(source, chat_template=templates)
    assert (source / "additional_chat_templates/tool_use.jinja").exists()
    run_program("export", source, tmp_path / "exported")
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path / "exported")
    assert exported.chat_template == templates


@pytest.mark.parametrize(
    "entries",
    [{"repetition_penalty": 1.8}, {"no_repeat_ngram_size": 1}, {"suppress_tokens": [*range(200)]}],
    ids=lambda entries: next(iter(entries)),
)
def test_generation_config_changes_greedy_output_as_in_transformers(tmp_path, entries):
    source = save_llama(tmp_path / "source")
    prompt = torch.tensor([[*TEXT.encode()]])
    default_ids = load_model(source).generate(prompt, max_new_tokens=40)
    update_json(source / "generation_config.json", remove=["_from_model_config"], **entries)
    expected = load_model(source).generate(prompt, max_new_tokens=40)
    assert not default_ids.equal(expected)
    flags = ["--greedy", "--json", "--max-tokens=40", "--precision=fp32"]
    actual = json.loads(run_program("generate", source, "--prompt", TEXT, *flags).stdout)
    assert actual["ids"] == expected[0, len(TEXT) :].tolist()


def make_adapter(base, vocab_size=None, **settings):
    """Returns a PEFT model in which every trainable tensor differs from its initial value."""
    model = load_model(base)
    if vocab_size:
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
    config = peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj", "v_proj"]} | settings)
    adapted = peft.get_peft_model(model, config)
    with torch.no_grad():
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return adapted


ADAPTERS = {
    "with a model config": {},
    "pickle": {},
    "resized": {"vocab_size": EOS_TOKEN_ID + 4},
    "modules_to_save": {"modules_to_save": ["lm_head", "norm"]},
    "both tables": {"modules_to_save": ["lm_head", "embed_tokens"], "vocab_size": EOS_TOKEN_ID + 4},
    "lm_head target": {"target_modules": ["q_proj", "lm_head"]},
    "embedding target": {"target_modules": ["q_proj", "embed_tokens"]},
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ADAPTERS)
def test_adapters_load_as_in_peft(tmp_path, name):
    base, adapter = save_llama(tmp_path / "base", tie_word_embeddings=True), tmp_path / "adapter"
    adapted = make_adapter(base, **ADAPTERS[name])
    adapted.save_pretrained(adapter, safe_serialization=name != "pickle")
    if name == "with a model config":
        shutil.copy(base / "config.json", adapter)
    run_program("export", adapter, tmp_path / "merged")
    assert_same_logits(load_exported_model(tmp_path / "merged"), adapted)


@pytest.mark.parametrize("has_base", [True, False])
@pytest.mark.parametrize("is_merged", [True, False])
def test_an_adapter_in_a_model_directory_is_applied_once(tmp_path, is_merged, has_base):
    base, combined_directory = save_llama(tmp_path / "base"), tmp_path / "both"
    shutil.copytree(base, combined_directory)
    adapted = make_adapter(base)
    adapted.save_pretrained(combined_directory)
    expected = adapted.merge_and_unload()
    if is_merged:
        expected.save_pretrained(combined_directory)
    if not has_base:
        shutil.rmtree(base)
    run_program("export", combined_directory, tmp_path / "exported")
    assert_same_logits(load_model(tmp_path / "exported"), expected)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ["pickle", "modules_to_save", "lm_head target"])
def test_training_continues_an_adapter(training_run, name):
    base, adapter = (
        save_llama(training_run.directory / "base", tie_word_embeddings=True),
        training_run.directory / "adapter",
    )
    adapted = make_adapter(base, lora_alpha=7, **ADAPTERS[name])
    adapted.save_pretrained(adapter)
    fine_tune(training_run, adapter, "lora.rank=2", *ONE_STEP)
    fine_tune(training_run, adapter, "lora.rank=2", *ONE_STEP, "train.steps=2")
    initial, final = (
        {name: x for name, x in load_file(file).items() if "proj.lora_" in name}
        for file in (
            path / "adapter_model.safetensors"
            for path in (adapter, training_run.output / "adapter")
        )
    )
    torch.testing.assert_close(final, initial, atol=0, rtol=0)
    continued = peft.AutoPeftModelForCausalLM.from_pretrained(training_run.output / "adapter")
    assert_same_logits(continued, adapted)
