"""Adapters against PEFT, frozen weights, and the dtype of an export."""

import copy
import json
import shutil

import peft
import pytest
import torch
import transformers
from families import (
    AUTO_CLASSES,
    compute_example_logits,
    make_loss_function,
    make_sequences,
    save_transformers_model,
)
from gradients import compute_tandem_gradients, compute_torch_gradients
from program import run_program
from runs import (
    DEVICE,
    compute_relative_error,
    load_weights,
    make_sentences,
    save_random_gpt2,
    write_jsonl,
)
from safetensors.torch import load_file

TARGETS = {
    "gpt2": ["c_attn", "c_proj", "c_fc"],
    "gptj": ["q_proj", "v_proj", "fc_out"],
    "t5": ["q", "k", "v", "o", "wi", "wo"],
    "albert": ["query", "value", "ffn", "ffn_output"],
    "llama": ["q_proj", "v_proj"],
    "qwen3": ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"],
}


def save_base_model(directory, family):
    if family == "gpt2":
        return save_random_gpt2(directory, n_positions=301, vocab_size=371)
    return save_transformers_model(directory, family, {})


def load_model(directory, family, **options):
    auto_class = AUTO_CLASSES.get(family, transformers.AutoModelForCausalLM)
    return auto_class.from_pretrained(directory, **options).eval()


def fine_tune_base(training_run, *arguments, **options):
    write_jsonl(training_run.corpus, [" ".join(make_sentences(4, seed)) for seed in range(50)])
    start = [
        f"model.from={training_run.directory / 'base'}",
        "tokenizer=bytes",
        "optimizer.lr=0.01",
    ]
    return training_run.train(*start, "schedule={name: constant, warmup: 0}", *arguments, **options)


@pytest.mark.parametrize("family", TARGETS)
def test_loss_and_gradients_agree_with_pefts(family, tmp_path):
    save_base_model(tmp_path / "base", family)
    settings = peft.LoraConfig(
        r=3, lora_alpha=5, target_modules=TARGETS[family], init_lora_weights=False
    )
    settings.fan_in_fan_out = family == "gpt2"
    adapted = peft.get_peft_model(load_model(tmp_path / "base", family), settings).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    sequences = make_sequences(family)
    float64_model = copy.deepcopy(adapted).double().requires_grad_()
    expected_means, expected = compute_torch_gradients(
        float64_model, lambda x: make_loss_function(sequences, family, {})(x.base_model.model)
    )
    actual_means, actual = compute_tandem_gradients(
        tmp_path / "adapter", sequences, "fp32", tmp_path, "recompute"
    )
    assert actual_means == pytest.approx(expected_means, abs=1e-4)
    assert actual.keys() == load_file(tmp_path / "adapter/adapter_model.safetensors").keys()
    worst = max(
        compute_relative_error(x, expected[name.replace(".weight", ".default.weight")])
        for name, x in actual.items()
    )
    print(f"{family}: worst gradient {worst:.1e}")
    assert worst < 1e-3

    run_program("export", tmp_path / "adapter", tmp_path / "merged", "--tokenizer=bytes")
    logits = [
        compute_example_logits(x, sequences[1][0])[0]
        for x in (load_model(tmp_path / "merged", family), adapted.base_model.model)
    ]
    assert compute_relative_error(*logits) < 1e-4


@pytest.mark.parametrize("family", ["gpt2", "t5", "qwen3"])
def test_peft_loads_the_adapter_and_the_run_resumes_exactly(family, training_run):
    base = training_run.directory / "base"
    save_base_model(base, family)
    arguments = [
        "lora.rank=4",
        "train.precision=bf16",
        *["data.objective=prefix_lm"] * (family == "t5"),
    ]
    fine_tune_base(training_run, *arguments, f"output={training_run.directory / 'uninterrupted'}")
    fine_tune_base(training_run, *arguments, "train.steps=3")
    fine_tune_base(training_run, *arguments)
    training_run.assert_same_run(training_run.directory / "uninterrupted")

    checkpoint = training_run.output / "checkpoints/step-6"
    (stored_base,) = training_run.output.glob("lora-base/*")
    assert load_weights(stored_base)
    assert all(x.equal(load_weights(base)[name]) for name, x in load_weights(stored_base).items())
    moments = load_file(checkpoint / "optimizer.safetensors")
    adapter = load_file(training_run.output / "adapter/adapter_model.safetensors")
    assert sum(map(torch.numel, moments.values())) == 2 * sum(map(torch.numel, adapter.values()))

    example = make_sequences(family)[1][0]
    adapted = peft.PeftModel.from_pretrained(
        load_model(base, family), training_run.output / "adapter"
    )
    expected = compute_example_logits(adapted.base_model.model, example)[0]
    assert (
        compute_relative_error(
            compute_example_logits(load_model(base, family), example)[0], expected
        )
        > 0.02
    )
    assert (
        compute_relative_error(
            compute_example_logits(load_model(training_run.output / "model", family), example)[0],
            expected,
        )
        < 1e-4
    )

    shutil.rmtree(base)
    fine_tune_base(training_run, *arguments, "train.steps=7")
    assert training_run.list_checkpoint_steps()[-1] == 7


def test_frozen_weights_are_unchanged(training_run):
    save_base_model(training_run.directory / "base", "qwen2")
    fine_tune_base(
        training_run,
        "model.freeze=[layers.0, embed_tokens, '*_proj.weight']",
        "train.precision=bf16",
    )
    before, after = (
        load_weights(training_run.directory / "base"),
        load_weights(training_run.output / "model"),
    )
    frozen = {x for x in before if ".0." in x or "embed" in x or x.endswith("_proj.weight")}
    assert {name for name in before if before[name].equal(after[name])} == frozen
    for setting, message in [
        ("model.freeze=layer.0", "matches no weight"),
        ("model.freeze=k_proj", "freeze both or neither"),
        ("model.freeze='*'", "nothing to train"),
        ("lora={rank: 2, targets: lm_head}", "matches no weight"),
        ("lora.alpha=2", "it needs lora.rank"),
    ]:
        assert message in fine_tune_base(training_run, setting, status=2).stderr


def test_freezing_changes_no_other_gradient(training_run):
    save_base_model(training_run.directory / "base", "gpt2")
    arguments = ["train={steps: 1, precision: fp32}", "optimizer.clip_norm=0"]
    fine_tune_base(training_run, *arguments, f"output={training_run.directory / 'all'}")
    fine_tune_base(training_run, *arguments, "model.freeze=[wte, ln_1, c_attn.weight, c_fc.bias]")
    actual, unfrozen = (
        load_file(x / "checkpoints/step-1/optimizer.safetensors")
        for x in (training_run.output, training_run.directory / "all")
    )
    assert "positions/first_moment" in actual
    assert len(actual) == len(unfrozen) - 2 * 9
    for name, moment in actual.items():
        torch.testing.assert_close(
            moment, unfrozen[name], atol=1e-6 if DEVICE == "cpu" else 1e-4, rtol=1e-3
        )


def test_new_token_embeddings_are_trained_with_lora(training_run):
    save_random_gpt2(training_run.directory / "base")
    fine_tune_base(training_run, "lora.rank=2", "model.special_tokens=['<a>', '<b>']")
    embedding = load_weights(training_run.output / "model")["transformer.wte.weight"]
    assert not embedding[:257].equal(
        load_weights(training_run.directory / "base")["transformer.wte.weight"]
    )
    adapter = load_file(training_run.output / "adapter/adapter_model.safetensors")
    assert adapter["base_model.model.transformer.wte.weight"].equal(embedding)


def test_an_export_has_the_sources_dtype_if_that_is_exact_or_requested(training_run):
    save_base_model(training_run.directory / "base", "llama").bfloat16().save_pretrained(
        training_run.directory / "base"
    )

    def read_dtypes(directory):
        config_dtype = json.loads((directory / "config.json").read_text())["dtype"]
        return {str(x.dtype) for x in load_weights(directory).values()} | {f"torch.{config_dtype}"}

    run_program(
        "export",
        training_run.directory / "base",
        training_run.directory / "exact",
        "--tokenizer=bytes",
    )
    assert read_dtypes(training_run.directory / "exact") == {"torch.bfloat16"}
    fine_tune_base(training_run)
    assert read_dtypes(training_run.output / "model") == {"torch.float32"}
    assert read_dtypes(training_run.output / "checkpoints/step-6") == {"torch.float32"}
    run_program("export", training_run.output, training_run.directory / "same")
    assert read_dtypes(training_run.directory / "same") == {"torch.float32"}
    run_program("export", training_run.output, training_run.directory / "half", "--precision=fp16")
    assert read_dtypes(training_run.directory / "half") == {"torch.float16"}
    fine_tune_base(training_run, "model.export_precision=bf16")
    assert read_dtypes(training_run.output / "model") == {"torch.bfloat16"}
