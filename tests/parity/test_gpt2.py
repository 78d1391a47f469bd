"""GPT-2's losses, gradients, optimizer steps and exports against transformers and torch.optim."""

import json
import random
import shutil

import pytest
import torch
import transformers
from gradients import check_gradients, compute_torch_gradients, make_causal_example
from program import ROOT, run_program
from runs import (
    DEVICE,
    EOS_TOKEN_ID,
    compute_mean_loss,
    compute_relative_error,
    load_exported_model,
    make_sentences,
    read_jsonl,
    save_random_gpt2,
    write_jsonl,
)
from safetensors.torch import load_file, save_file

ODD_MODELS = {
    "odd": {"vocab_size": 301, "n_embd": 39, "n_head": 3, "n_layer": 3, "n_positions": 131},
    "untied": {"tie_word_embeddings": False, "n_inner": 71, "activation_function": "gelu"},
    "scaled": {"scale_attn_by_inverse_layer_idx": True, "activation_function": "silu"},
    "unscaled": {"scale_attn_weights": False, "layer_norm_epsilon": 0.01, "n_head": 6},
    "long": {"n_embd": 128, "n_head": 2, "n_positions": 500},
    "wide heads": {"n_embd": 128, "n_head": 1, "activation_function": "relu"},
}


def make_loss_function(documents):
    return lambda model: {"tokens": compute_mean_loss(model, documents)}


def check_documents(model, directory, documents, scratch_directory):
    check_gradients(
        model,
        make_loss_function(documents),
        directory,
        [list(map(make_causal_example, documents))],
        scratch_directory,
    )


@pytest.mark.parametrize("name", ODD_MODELS)
def test_gradients_of_odd_sized_models(name, tmp_path):
    model = save_random_gpt2(tmp_path / "model", **ODD_MODELS[name])
    rng = random.Random(0)
    lengths = (model.config.n_positions + 1, 2, 17, 50)
    documents = [rng.choices(range(model.config.vocab_size), k=length) for length in lengths]
    check_documents(model, tmp_path / "model", documents, tmp_path)


def test_gradients_of_gpt2(gpt2, tmp_path):
    ids = transformers.AutoTokenizer.from_pretrained(gpt2).encode((ROOT / "LICENSE").read_text())
    model = transformers.GPT2LMHeadModel.from_pretrained(gpt2).eval()
    # About 1,024 tokens. On one short text, either program's bf16 error has a high variance.
    documents = [ids[300 * i :][: 94 + 10 * i] for i in range(8)]
    check_documents(model, gpt2, documents, tmp_path)


def check_optimizer_steps(training_run, model, directory, documents, schedule, lr, *arguments):
    """Trains 20 steps, each on all of `documents`, and compares them with torch.optim.AdamW."""
    length = sum(len(ids) - 1 for ids in documents)
    training_run.train(
        f"model={{from: {directory}, dropout: 0}}",
        f"data={{length: {length}, holdout: 0}}",
        "train={steps: 20, batch: 1, precision: fp32}",
        f"optimizer={{lr: {lr}, weight_decay: 0.1, clip_norm: 1}}",
        f"schedule={{name: {schedule}, warmup: 3}}",
        *arguments,
    )
    model.double()  # so that only Tandem's rounding error remains
    start = {name: value.detach().clone() for name, value in model.named_parameters()}
    groups = [
        {
            "params": [p for p in model.parameters() if (p.ndim > 1) == decay],
            "weight_decay": 0.1 * decay,
        }
        for decay in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups, lr=lr, fused=True)
    name = "constant_with_warmup" if schedule == "constant" else schedule
    scheduler = transformers.get_scheduler(name, optimizer, 3, 20)
    metrics = training_run.read_metrics()
    assert [line["step"] for line in metrics] == list(range(1, 21))
    for line in metrics:
        loss = compute_mean_loss(model, documents)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        assert line["loss"] == pytest.approx(loss.item(), abs=1e-4)
        assert line["grad_norm"] == pytest.approx(norm.item(), rel=1e-3)
        assert line["lr"] == pytest.approx(scheduler.get_last_lr()[0], rel=1e-12)
        assert line["tokens"] == line["step"] * length
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()

    actual = dict(load_exported_model(training_run.output / "model").named_parameters())
    deltas = [
        torch.cat([(end[name] - start[name]).flatten() for name in start])
        for end in (actual, dict(model.named_parameters()))
    ]
    print(f"relative error of the weight deltas: {compute_relative_error(*deltas):.1e}")
    assert compute_relative_error(*deltas) < 1e-2


@pytest.mark.parametrize("schedule", ["cosine", "linear", "constant"])
def test_twenty_optimizer_steps(training_run, schedule):
    model = save_random_gpt2(training_run.directory / "start", **ODD_MODELS["odd"])
    texts = make_sentences(3)
    write_jsonl(training_run.corpus, texts)
    documents = [[*text.encode(), EOS_TOKEN_ID] for text in texts]
    check_optimizer_steps(
        training_run,
        model,
        training_run.directory / "start",
        documents,
        schedule,
        1e-3,
        "tokenizer=bytes",
    )


@pytest.mark.soak
def test_twenty_optimizer_steps_of_gpt2(training_run, gpt2):
    texts = make_sentences(4)
    write_jsonl(training_run.corpus, texts)
    tokenizer = transformers.AutoTokenizer.from_pretrained(gpt2)
    documents = [[*tokenizer.encode(text), tokenizer.eos_token_id] for text in texts]
    model = transformers.GPT2LMHeadModel.from_pretrained(gpt2).eval()
    check_optimizer_steps(training_run, model, gpt2, documents, "cosine", 5e-5)


def test_bf16_matches_fp32_on_long_packed_sequences(training_run):
    """Op tests use small shapes, and a slightly wrong gradient still lowers the loss."""
    sizes = {"n_embd": 256, "n_head": 4, "n_layer": 2, "n_positions": 512}
    training_run.config.write_text(json.dumps({"model_type": "gpt2", "vocab_size": 257, **sizes}))
    write_jsonl(
        training_run.corpus, [" ".join(make_sentences(1 + seed % 40, seed)) for seed in range(200)]
    )
    arguments = ["data.length=512", "model.dropout=0", "optimizer.lr=5e-4", "train.steps=12"]
    training_run.train(
        *arguments, "train.precision=fp32", f"output={training_run.directory / 'fp32'}"
    )
    training_run.train(*arguments, "train.precision=bf16")
    for line, expected in zip(
        training_run.read_metrics(),
        training_run.read_metrics(training_run.directory / "fp32"),
        strict=True,
    ):
        assert line["loss"] == pytest.approx(expected["loss"], abs=5e-3)
        assert line["grad_norm"] == pytest.approx(expected["grad_norm"], rel=0.02)


def test_int8_matches_bf16_and_resumes_exactly(training_run):
    write_jsonl(training_run.corpus, [" ".join(make_sentences(9, seed)) for seed in range(200)])
    arguments = ["data.length=64", "train={steps: 40, device: cpu}", "optimizer.lr=3e-3"]
    avx2 = {"ATEN_CPU_CAPABILITY": "avx2"}
    assert (
        "use auto"
        in training_run.train(*arguments, "train.precision=int8", env=avx2, status=2).stderr
    )
    if (
        "(AVX3_ZEN4)"
        not in training_run.train(*arguments, f"output={training_run.directory / 'auto'}").stderr
    ):
        pytest.skip("this CPU has no int8 speedup")
    training_run.train(
        *arguments, "train.precision=int8", f"output={training_run.directory / 'int8'}"
    )
    int8_losses, auto_losses = (
        [x["loss"] for x in training_run.read_metrics(training_run.directory / n)]
        for n in ("int8", "auto")
    )
    assert int8_losses != auto_losses and int8_losses == pytest.approx(auto_losses, rel=0.01)

    arguments += ["train.precision=int8", "checkpoint.keep_every=15"]
    training_run.train(*arguments)
    for step in (30, 40):
        shutil.rmtree(training_run.output / f"checkpoints/step-{step}")
    assert "resuming from step 15" in training_run.train(*arguments).stderr
    training_run.assert_same_run(training_run.directory / "int8")


def test_a_short_last_step_is_normalized_by_its_target_count(training_run):
    model = save_random_gpt2(training_run.directory / "start")
    texts = [text.ljust(32, "!")[:32] for text in make_sentences(7)]
    write_jsonl(training_run.corpus, texts)
    training_run.train(
        f"model.from={training_run.directory / 'start'}",
        "tokenizer=bytes",
        "data={shuffle: false, holdout: 0}",
        "train={epochs: 1, micro_batch: 1, precision: fp32}",
        "optimizer.lr=0",
    )
    _, last = training_run.read_metrics()
    documents = [[*text.encode(), EOS_TOKEN_ID] for text in texts[4:]]
    means, gradients = compute_torch_gradients(model, make_loss_function(documents))
    norm = torch.cat([gradient.flatten() for gradient in gradients.values()]).norm().item()
    assert last["loss"] == pytest.approx(means["tokens"], abs=1e-5)
    assert last["grad_norm"] == pytest.approx(norm, rel=1e-4)


@pytest.mark.parametrize("batch", [1, 5, 13])
def test_eval_counts_each_target_once_at_any_batch_size(tmp_path, batch):
    model = save_random_gpt2(tmp_path / "model")
    texts = make_sentences(13)
    data = write_jsonl(tmp_path / "data.jsonl", texts)
    # Sequences have 64 inputs, and a split document continues in the next one without context.
    chunks, used = [], 0
    for ids in ([*text.encode(), EOS_TOKEN_ID] for text in texts):
        while len(ids) > 1:
            chunk_length = min(len(ids) - 1, 64 - used % 64)
            chunks.append(ids[: chunk_length + 1])
            ids, used = ids[chunk_length:], used + chunk_length
    completed = run_program(
        *("eval", tmp_path / "model", "--tokenizer", "bytes", "--data", data, "--json"),
        *("--precision", "fp32", "--device", DEVICE, "--batch", batch),
    )
    result = json.loads(completed.stdout)[str(data)]
    assert result["tokens"] == sum(map(len, texts))
    assert result["loss"] == pytest.approx(compute_mean_loss(model, chunks).item(), abs=1e-5)


def test_validation_disables_dropout_and_matches_eval(training_run):
    data = write_jsonl(training_run.directory / "held.jsonl", make_sentences(30, seed=1))
    training_run.train(
        f"data.validation={{held: {data}}}", "eval={every: 4, limit: 5}", "train.precision=fp32"
    )
    lines = read_jsonl(training_run.output / "validation.jsonl")
    assert [line["step"] for line in lines] == [0, 4, 6]
    completed = run_program(
        *("eval", training_run.output, "--data", data, "data.length=32", "--limit", 5, "--json"),
        *("--precision", "fp32", "--device", DEVICE),
    )
    assert lines[-1]["sets"]["held"] == pytest.approx(
        json.loads(completed.stdout)[str(data)], rel=1e-5
    )


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize(("vocab_size", "new_vocab_size"), [(257, 259), (300, 300)])
def test_added_tokens_preserve_the_old_logits(training_run, tied, vocab_size, new_vocab_size):
    before = save_random_gpt2(
        training_run.directory / "start", vocab_size=vocab_size, tie_word_embeddings=tied
    )
    training_run.train(
        f"model.from={training_run.directory / 'start'}",
        "model.special_tokens=[<a>, <b>]",
        "tokenizer=bytes",
        "optimizer.lr=0",
    )
    after = load_exported_model(training_run.output / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(training_run.output / "model")
    assert tokenizer.encode("x<b><a>") == [ord("x"), 258, 257]
    assert after.config.vocab_size == len(after.lm_head.weight) == new_vocab_size
    ids = torch.tensor([list(b"some text")])
    torch.testing.assert_close(after(ids).logits[..., :vocab_size], before(ids).logits)


def test_a_tied_weight_loads_under_either_name_and_stays_tied(training_run):
    start = training_run.directory / "start"
    save_random_gpt2(start)
    tensors = load_file(start / "model.safetensors")
    embedding = tensors.pop("transformer.wte.weight")
    arguments = [f"model.from={start}", "tokenizer=bytes", "optimizer.lr=1e-4"]

    save_file(tensors, start / "other.safetensors")
    (start / "other.safetensors").replace(start / "model.safetensors")
    assert "no tensor transformer.wte.weight" in training_run.train(*arguments, status=2).stderr

    save_file({**tensors, "lm_head.weight": embedding}, start / "other.safetensors")
    (start / "other.safetensors").replace(start / "model.safetensors")
    training_run.train(*arguments)
    model = load_exported_model(training_run.output / "model")
    assert model.lm_head.weight is model.transformer.wte.weight
    assert 0 < compute_relative_error(model.lm_head.weight, embedding) < 0.01


def test_initialization_matches_the_gpt2_paper(training_run):
    training_run.config.write_text(
        json.dumps({**json.loads(training_run.config.read_text()), "n_embd": 128})
    )
    training_run.train("optimizer.lr=0")
    for name, value in load_exported_model(training_run.output / "model").named_parameters():
        is_norm_weight = value.ndim == 1 and name.endswith("weight")
        # Residual projections are scaled by 1 / sqrt(number of sublayers).
        std = 0 if value.ndim == 1 else 0.02 / 4**0.5 if "c_proj" in name else 0.02
        assert value.mean().item() == pytest.approx(1 if is_norm_weight else 0, abs=1e-3), name
        assert value.std().item() == pytest.approx(std, rel=0.05), name
