"""GPT-J, T5, ALBERT and Llama against transformers, and their variants against reference models."""

import copy
import json
from functools import partial

import pytest
import torch
import transformers
from families import (
    ALBERT,
    AUTO_CLASSES,
    GPTJ,
    SIZES,
    VOCAB_SIZE,
    compute_example_logits,
    make_loss_function,
    make_sequences,
    save_transformers_model,
)
from gradients import check_gradients, make_causal_example
from program import ROOT, run_program
from reference_models import LeanAlbert, MeshGptJ
from runs import DEVICE, EOS_TOKEN_ID, compute_relative_error, make_sentences, write_jsonl
from safetensors.torch import load_file, save_file

ROPE_SCALING = {"factor": 4.0, "original_max_position_embeddings": 100, "rope_theta": 500.0}
LOW_LR = "optimizer.lr=1e-3"

STANDARD_CONFIGS = {
    "gptj": ("gptj", {}),
    "gptj, full rotary": ("gptj", {"rotary_dim": 14, "n_inner": 55, "tie_word_embeddings": True}),
    "llama": ("llama", {"tie_word_embeddings": True}),
    "llama 3": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 6}
        | {
            "rope_parameters": ROPE_SCALING
            | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
        },
    ),
    "qwen2": (
        "qwen2",
        {"num_key_value_heads": 1, "rope_parameters": ROPE_SCALING | {"rope_type": "yarn"}},
    ),
    "qwen3": (
        "qwen3",
        {"num_key_value_heads": 3, "rope_scaling": {"type": "linear", "factor": 3.0}},
    ),
    "t5 1.0": ("t5", {}),
    "t5 1.1": ("t5", {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
    "t5, uneven": (
        "t5",
        {
            "feed_forward_proj": "gated-silu",
            "num_decoder_layers": 3,
            "relative_attention_num_buckets": 14,
            "relative_attention_max_distance": 40,
        },
    ),
    "albert": ("albert", {}),
    "albert, groups": (
        "albert",
        {
            "num_hidden_layers": 5,
            "num_hidden_groups": 2,
            "inner_group_num": 2,
            "hidden_act": "gelu",
        },
    ),
}
VARIANTS = {
    "fixed, no bias": {"position_embedding": "fixed", "norm": "layernorm-nobias", "z_loss": 0.01},
    "t5, rms": {"position_embedding": "t5", "norm": "rmsnorm", "embedding_bias": True},
    "rms with bias": {"norm": "rmsnorm-bias"},
    "scale": {"norm": "scalenorm"},
    "scale with bias": {"norm": "scalenorm-bias", "position_embedding": "t5"},
    "version 2": {"block": "gated", "head_dim": 10, "z_loss": 0.01},
}


def train_tandem_model(training_run, family, settings, *arguments):
    """Trains from random weights, and returns the export directory."""
    config = {"model_type": family, "vocab_size": VOCAB_SIZE, **SIZES[family], **settings}
    training_run.config.write_text(json.dumps(config))
    write_jsonl(training_run.corpus, [" ".join(make_sentences(4, seed)) for seed in range(50)])
    training_run.train("tokenizer=bytes", "optimizer.lr=0.02", *arguments)
    return training_run.output / "model"


def perturb_weights(directory):
    """Adds noise to every weight, so that no initial 0 or 1 can hide an error."""
    torch.manual_seed(0)
    file = directory / "model.safetensors"
    tensors = {name: x + 0.1 * torch.randn_like(x) for name, x in load_file(file).items()}
    save_file(tensors, directory / "perturbed", metadata={"format": "pt"})
    (directory / "perturbed").replace(file)
    return directory


def load_family_model(directory, family):
    model, report = AUTO_CLASSES[family].from_pretrained(directory, output_loading_info=True)
    assert not any(report.values()), report
    return model.eval()


@pytest.mark.parametrize("name", STANDARD_CONFIGS)
def test_gradients_of_transformers_models(name, tmp_path):
    family, settings = STANDARD_CONFIGS[name]
    model, sequences = (
        save_transformers_model(tmp_path / "model", family, settings),
        make_sequences(family),
    )
    check_gradients(
        model, make_loss_function(sequences, family, {}), tmp_path / "model", sequences, tmp_path
    )


@pytest.mark.parametrize("name", ["gptj", "t5 1.0", "t5 1.1", "albert, groups", "qwen3"])
def test_gradients_of_tandem_exports(name, training_run):
    family, settings = STANDARD_CONFIGS[name]
    directory, sequences = (
        perturb_weights(train_tandem_model(training_run, family, settings, LOW_LR)),
        make_sequences(family),
    )
    check_gradients(
        load_family_model(directory, family),
        make_loss_function(sequences, family, {}),
        directory,
        sequences,
        training_run.directory,
    )


@pytest.mark.parametrize("name", VARIANTS)
def test_gptj_variants(name, training_run):
    directory, sequences = (
        perturb_weights(train_tandem_model(training_run, "gptj", VARIANTS[name], LOW_LR)),
        make_sequences("gptj"),
    )
    with pytest.raises(ValueError, match="mesh_gptj"):
        transformers.AutoConfig.from_pretrained(directory)
    compute_losses = make_loss_function(sequences, "gptj", VARIANTS[name])
    check_gradients(
        MeshGptJ(directory), compute_losses, directory, sequences, training_run.directory
    )


def test_lean_albert(training_run):
    directory, sequences = (
        perturb_weights(train_tandem_model(training_run, "lean_albert", {}, LOW_LR)),
        make_sequences("albert"),
    )
    with pytest.raises(ValueError, match="lean_albert"):
        transformers.AutoConfig.from_pretrained(directory)
    check_gradients(
        LeanAlbert(directory),
        make_loss_function(sequences, "albert", {}),
        directory,
        sequences,
        training_run.directory,
    )


def test_an_embedding_bias_is_folded_into_the_export(training_run):
    directory = train_tandem_model(
        training_run, "gptj", {"embedding_bias": True, "init": "mesh", "z_loss": 1e-4}
    )
    trained = MeshGptJ(training_run.output / "checkpoints/step-6")
    assert trained.get_tensor("transformer.wte.bias").abs().min() > 0
    example = make_sequences("gptj")[1][0]
    logits = [
        compute_example_logits(model, example)[0]
        for model in (load_family_model(directory, "gptj"), trained)
    ]
    assert compute_relative_error(*logits) < 1e-5


@pytest.mark.parametrize("family", ["gptj", "t5", "albert", "lean_albert", "llama"])
def test_dropout_resumes_exactly_and_is_independent_of_micro_batch_size(family, training_run):
    settings = {"z_loss": 0.01} if family == "gptj" else {}
    arguments = [
        "model.dropout=0.2",
        "train.precision=fp32",
        "schedule={name: constant, warmup: 0}",
    ]
    uninterrupted, accumulated = (
        training_run.directory / "uninterrupted",
        training_run.directory / "split",
    )
    train_tandem_model(training_run, family, settings, *arguments, f"output={uninterrupted}")
    train_tandem_model(training_run, family, settings, *arguments, "train.steps=3")
    train_tandem_model(training_run, family, settings, *arguments)
    training_run.assert_same_run(uninterrupted)

    extra_arguments = [
        "train={micro_batch: 1, recompute: true, threads: 3, steps: 2}",
        f"output={accumulated}",
    ]
    train_tandem_model(training_run, family, settings, *arguments, *extra_arguments)
    if DEVICE == "cpu":
        for actual, expected in zip(
            training_run.read_metrics(accumulated), training_run.read_metrics(), strict=False
        ):
            del actual["tokens_per_s"], expected["tokens_per_s"]
            assert actual == pytest.approx(expected, rel=2e-3)


@pytest.mark.parametrize("family", SIZES)
def test_norm_weights_and_biases_are_not_decayed(family, training_run):
    tensors = []
    for decay in (0, 10):
        arguments = ["train.steps=1", f"optimizer.weight_decay={decay}", "schedule.warmup=0"]
        train_tandem_model(
            training_run, family, {}, *arguments, f"output={training_run.directory / str(decay)}"
        )
        tensors.append(load_file(training_run.directory / f"{decay}/model/model.safetensors"))
    for name, value in tensors[0].items():
        assert torch.allclose(value, tensors[1][name], atol=1e-6) == (value.ndim == 1), name


@pytest.mark.parametrize(("vocab_size", "new_vocab_size"), [(257, 259), (300, 300)])
def test_new_tokens_resize_the_head_bias_and_keep_padding_rows(
    training_run, vocab_size, new_vocab_size
):
    before = (
        AUTO_CLASSES["gptj"]
        .from_config(transformers.GPTJConfig(vocab_size=vocab_size, **GPTJ))
        .eval()
    )
    before.lm_head.bias.data.normal_()
    before.save_pretrained(training_run.directory / "start")
    extra_arguments = ["model.special_tokens=[<a>, <b>]", "tokenizer=bytes", "optimizer.lr=0"]
    training_run.train(f"model.from={training_run.directory / 'start'}", *extra_arguments)
    after = load_family_model(training_run.output / "model", "gptj")
    assert after.config.vocab_size == len(after.lm_head.bias) == new_vocab_size
    ids = torch.tensor([list(b"some text")])
    torch.testing.assert_close(after(ids).logits[..., :vocab_size], before(ids).logits)


def test_t5_initialization_matches_transformers(training_run):
    sizes = {"d_model": 128, "d_kv": 32, "d_ff": 256, "num_heads": 16}
    actual = load_family_model(
        train_tandem_model(training_run, "t5", sizes, "optimizer.lr=0", "train.steps=1"), "t5"
    )
    expected = dict(AUTO_CLASSES["t5"].from_config(actual.config).named_parameters())
    for name, value in actual.named_parameters():
        assert value.square().mean().item() == pytest.approx(
            expected[name].square().mean().item(), rel=0.3
        ), name


def test_gptj_mesh_initialization_matches_mesh_transformer(training_run):
    sizes = {"n_embd": 192, "n_layer": 4, "init": "mesh"}
    directory = train_tandem_model(training_run, "gptj", sizes, "optimizer.lr=0", "train.steps=1")
    for name, value in load_file(directory / "model.safetensors").items():
        if value.ndim == 2:
            std = (VOCAB_SIZE if "wte" in name else 192) ** -0.5
            std *= 2 / 4 if "out" in name else 1
            # A unit normal distribution truncated at ±2 has a standard deviation of 0.8796.
            assert value.std().item() == pytest.approx(0.8796 * std, rel=0.02), name
            assert value.abs().max() <= 2.0001 * std


def generate_greedy(directory, prompts, *arguments):
    prompt_arguments = [word for prompt in prompts for word in ("--prompt", prompt)]
    completed = run_program(
        *("generate", directory, *prompt_arguments, "--greedy", "--json", "--max-tokens", 30),
        *("--precision", "fp32", "--device", DEVICE, *arguments),
    )
    return [json.loads(line) for line in completed.stdout.splitlines()]


@pytest.mark.parametrize("name", ["gptj", "t5 1.0", "t5 1.1"])
def test_greedy_output_of_odd_sized_models(name, tmp_path):
    family, settings = STANDARD_CONFIGS[name]
    model = save_transformers_model(tmp_path, family, {**settings, "vocab_size": 257})
    prompts = make_sentences(3)
    for prompt, actual in zip(
        prompts, generate_greedy(tmp_path, prompts, "--tokenizer=bytes"), strict=True
    ):
        ids = [*prompt.encode(), *[EOS_TOKEN_ID] * (family == "t5")]
        expected = model.generate(torch.tensor([ids]), max_new_tokens=30, do_sample=False)[0]
        assert actual["ids"] == expected[1 if family == "t5" else len(ids) :].tolist()


def compute_relu_margin(model, sequence):
    """Near 0, rounding determines the sign of a ReLU's input, and therefore its gradient."""
    margins = [1.0]

    def record_margin(_, inputs):
        margins.append((inputs[0].abs().min() / inputs[0].std()).item())

    relus = [module for module in model.modules() if isinstance(module, torch.nn.ReLU)]
    hooks = [relu.register_forward_pre_hook(record_margin) for relu in relus]
    with torch.no_grad():
        if relus:
            make_loss_function([sequence], "t5", {})(model)
    for hook in hooks:
        hook.remove()
    return min(margins)


def test_greedy_output_and_gradients_of_real_t5(t5, tmp_path):
    model, tokenizer = load_family_model(t5, "t5"), transformers.AutoTokenizer.from_pretrained(t5)
    prompts = [
        "translate English to German: The house is wonderful, and the garden is large.",
        "summarize: " + " ".join((ROOT / "LICENSE").read_text().split()[:200]),
        "The <extra_id_0> walks in <extra_id_1> park.",
        "Is the sky blue?",
    ]
    for prompt, actual in zip(
        prompts, generate_greedy(t5, prompts, "--special-tokens"), strict=True
    ):
        inputs = tokenizer(prompt, return_tensors="pt")
        expected = model.generate(**inputs, max_new_tokens=30, do_sample=False)[0, 1:].tolist()
        assert actual["ids"] == expected
        if "<" not in prompt:
            assert actual["text"] == tokenizer.decode(
                expected, skip_special_tokens=True, clean_up_tokenization_spaces=False
            )

    ids = tokenizer.encode((ROOT / "LICENSE").read_text())
    sequences = [
        [{**make_causal_example([0, *ids[i + 90 : i + 130]]), "source": ids[i : i + 90]}]
        for i in range(0, 2100, 150)
    ]
    sequences = sorted(sequences, key=partial(compute_relu_margin, copy.deepcopy(model).double()))[
        -5:
    ]
    check_gradients(model, make_loss_function(sequences, "t5", {}), t5, sequences, tmp_path)


def test_a_masked_lm_gets_a_new_sentence_order_head(training_run):
    source_directory = training_run.directory / "start"
    config = transformers.AlbertConfig(**ALBERT, vocab_size=257)
    before = transformers.AlbertForMaskedLM(config).eval()
    before.save_pretrained(source_directory)
    completed = training_run.train(
        f"model.from={source_directory}", "tokenizer=bytes", "optimizer.lr=0"
    )
    assert "sop_classifier.classifier.weight" in completed.stderr
    ids = torch.tensor([list(b"some text")])
    logits = load_family_model(training_run.output / "model", "albert")(ids).prediction_logits
    assert logits.shape[-1] == 260
    torch.testing.assert_close(logits[..., :257], before(ids).logits)
    assert (
        "does not support text generation"
        in run_program("generate", training_run.output, "--prompt=a", status=2).stderr
    )


@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_research_script_checkpoints_load(family, training_run):
    """The GPT-2 file has more tokens than its config; the T5 file also contains trainer state."""
    import numpy
    from runs import save_random_gpt2

    source_directory = training_run.directory / "start"
    if family == "gpt2":
        model, file = save_random_gpt2(source_directory), training_run.directory / "model_latest.pt"
        model.resize_token_embeddings(261)
        torch.save(model.half().state_dict(), file, _use_new_zipfile_serialization=False)
    else:
        model, file = (
            save_transformers_model(source_directory, "t5", {}),
            training_run.directory / "model_100.pth",
        )
        optimizer = torch.optim.AdamW(model.parameters())
        sum(value.sum() for value in model.parameters()).backward()
        optimizer.step()
        state = {
            "model_state_dict": model.state_dict(),
            "optimizer_state_dict": optimizer.state_dict(),
            "lr_scheduler_state_dict": transformers.get_scheduler(
                "linear", optimizer, 1, 9
            ).state_dict(),
            "iteration": 100,
            "metrics": {"loss": numpy.float64(1.5)},
        }
        torch.save(state, file)
    training_run.train(
        f"model={{from: {file}, config: {source_directory}}}", "tokenizer=bytes", "optimizer.lr=0"
    )
    actual = load_file(training_run.output / "model/model.safetensors")
    assert actual.keys() == dict(model.named_parameters()).keys()
    for name, value in model.named_parameters():
        assert actual[name].equal(value.float()), name


@pytest.mark.parametrize(
    ("family", "setting", "message"),
    [
        ("gptj", "model.set.norm=batchnorm", 'norm is "batchnorm"; Tandem implements layernorm,'),
        ("gptj", "model.set.rotary_dim=16", "at most the head size, 14"),
        ("gptj", "model.set.n_layers=1", "did you mean n_layer?"),
        ("gptj", "data.objective=masked", "gptj supports only causal, completion, chat, story"),
        ("t5", "model.set.feed_forward_proj=gated-mish", "feed_forward_proj is"),
        ("t5", "train.precision=fp16", "overflow fp16"),
        ("albert", "model.set.position_embedding_type=relative_key", "position_embedding_type is"),
        ("albert", "sample.tokens=5", "does not support text generation"),
    ],
)
def test_unsupported_settings_are_rejected_by_name(training_run, family, setting, message):
    training_run.config.write_text(
        json.dumps({"model_type": family, "vocab_size": 257, **SIZES[family]})
    )
    assert message in training_run.train(setting, status=2).stderr
    assert not training_run.output.exists()


def test_t5_supports_activations_outside_the_fp16_range(tmp_path):
    save_transformers_model(tmp_path / "model", "t5", {})
    tensors = load_file(tmp_path / "model/model.safetensors")
    tensors = {name: value * (1e6 if ".wo." in name else 1) for name, value in tensors.items()}
    save_file(tensors, tmp_path / "large.safetensors", metadata={"format": "pt"})
    (tmp_path / "large.safetensors").replace(tmp_path / "model/model.safetensors")
    sequences, model = make_sequences("t5"), load_family_model(tmp_path / "model", "t5")
    check_gradients(
        model, make_loss_function(sequences, "t5", {}), tmp_path / "model", sequences, tmp_path
    )
