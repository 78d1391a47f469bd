"""Recipes: their defaults, their validation, and the memory plan."""

import json
import os
import pty
import re
import subprocess

import pytest
import yaml
from program import BIN, ROOT, measure_peak_memory, run_program
from runs import (
    SMALL_GPT2,
    load_exported_model,
    make_sentences,
    read_jsonl,
    save_random_gpt2,
    write_jsonl,
)


def read_resolved_recipe(training_run):
    return yaml.safe_load((training_run.output / "recipe.yaml").read_text())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["optimizer.weight_decy=0"], "did you mean optimizer.weight_decay?"),
        (["train.lr=1"], "did you mean optimizer.lr?"),
        (["train.batch=0"], "train.batch is '0'; it must be an integer, at least 1"),
        (["train.precision=int4"], "one of auto, bf16, fp16, fp32"),
        (["train={steps: 5, epochs: 1}"], "only one of train.steps"),
        (["model.set.n_layer=[1, 2]"], "each name to one value"),
        (["model.config=missing.json"], "missing.json"),
        (["data.length=65"], "data.length is 65, but the model's maximum sequence length is 64"),
        (["data.train=missing.txt"], "missing.txt"),
        (["schedule.end_lr=1"], "above optimizer.lr"),
        (["sample.prompt=" + "x" * 65], "65 tokens"),
        (["output="], "there is no output"),
        (["train.memory=0.001"], "but 1.0 MiB is available"),
    ],
)
def test_an_invalid_option_prints_one_error_and_creates_no_output(training_run, arguments, message):
    completed = training_run.train(*arguments, status=2)
    assert message in completed.stderr
    assert completed.stderr.count("error:") == 1
    assert not completed.stdout
    assert not training_run.output.exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "bert"}, 'model_type is "bert"; Tandem implements gpt2'),
        ({"n_head": 5}, "n_head is 5; it must divide"),
        ({"n_layer": -1}, "n_layer is -1"),
        ({"activation_function": "mish"}, 'activation_function is "mish"'),
        ({"add_cross_attention": True}, "add_cross_attention is true"),
        ({"vocab_size": 100}, "has 257 tokens, but the model's vocab_size is 100"),
        ({"n_embd": 65536, "n_layer": 100}, "parameters with their gradients and optimizer state"),
    ],
)
def test_an_invalid_config_is_rejected_by_name(training_run, settings, message):
    training_run.config.write_text(json.dumps({"model_type": "gpt2", **SMALL_GPT2, **settings}))
    assert message in training_run.train("tokenizer=bytes", status=2).stderr


def test_a_recipe_error_reports_its_line(training_run):
    training_run.recipe.write_text(training_run.recipe.read_text() + "optimiser:\n  lr: 1\n")
    assert (
        f"{training_run.recipe}:6: unknown option optimiser; did you mean"
        in training_run.train(status=2).stderr
    )


def test_tensors_without_a_parameter_are_rejected(training_run):
    save_random_gpt2(training_run.directory / "start", n_layer=3)
    training_run.config.replace(training_run.directory / "start/config.json")
    completed = training_run.train(
        f"model.from={training_run.directory / 'start'}", "tokenizer=bytes", status=2
    )
    assert "no parameter for the tensor transformer.h.2" in completed.stderr


def test_a_tokenizer_that_differs_from_the_models_is_rejected(training_run, gpt2):
    assert (
        "not the one"
        in training_run.train(f"model.from={gpt2}", "tokenizer=bytes", status=2).stderr
    )


def test_an_output_directory_with_user_files_is_rejected(training_run):
    before = training_run.recipe.read_text()
    assert (
        "would overwrite" in training_run.train(f"output={training_run.directory}", status=2).stderr
    )
    assert training_run.recipe.read_text() == before


def test_cuda_without_a_gpu_is_rejected(training_run):
    completed = training_run.train("train.device=cuda", status=2, env={"CUDA_VISIBLE_DEVICES": ""})
    assert "the device is cuda, but" in completed.stderr


def test_fine_tuning_defaults(training_run):
    save_random_gpt2(training_run.directory / "bare")
    run_program(
        "export",
        training_run.directory / "bare",
        training_run.directory / "start",
        "--tokenizer",
        "bytes",
    )
    training_run.recipe.write_text(
        "model: {from: start}\ndata: {train: corpus.jsonl}\noutput: run\n"
    )
    training_run.train(cwd=training_run.directory)
    recipe = read_resolved_recipe(training_run)
    assert (recipe["optimizer"]["lr"], recipe["data"]["length"]) == (5e-5, 64)
    held_out = read_jsonl(training_run.output / "validation.jsonl")[0]["sets"]["holdout"]["tokens"]
    assert training_run.read_metrics()[-1]["tokens"] + held_out == sum(
        map(len, make_sentences(200))
    )


def test_a_length_in_tokens_is_rounded_up_to_full_steps(training_run):
    training_run.train("train.tokens=300")
    assert [line["tokens"] for line in training_run.read_metrics()] == [128, 256, 384]


def test_gradient_accumulation_preserves_steps_and_learning_rates(training_run):
    training_run.train("train.precision=fp32", f"output={training_run.directory / 'full_batch'}")
    training_run.train("train={precision: fp32, micro_batch: 1}")
    assert len(training_run.read_metrics()) == 6
    for accumulated, full_batch in zip(
        training_run.read_metrics(),
        training_run.read_metrics(training_run.directory / "full_batch"),
        strict=True,
    ):
        assert accumulated["lr"] == full_batch["lr"]
        assert accumulated["loss"] == pytest.approx(full_batch["loss"], abs=1e-5)


def test_utilization_is_logged_only_with_a_known_peak(training_run):
    known = training_run.train("train.device=cpu").stderr
    assert "% of peak" in known
    assert re.search(r"peak [\d,]+ GFLOP/s", known)
    unknown = training_run.train("train={device: cpu, precision: fp16}", "--restart").stderr
    assert "% of peak" not in unknown


def test_the_micro_batch_fits_the_memory_and_is_kept_on_resume(training_run):
    training_run.config.write_text(json.dumps({"model_type": "gpt2", **SMALL_GPT2, "n_layer": 24}))
    arguments = ["train={batch: 16, precision: fp32}", "data.length=64", "train.steps=1"]
    log = training_run.train(*arguments, f"output={training_run.directory / 'unlimited'}").stderr
    unlimited_mib = float(re.search(r"about ([\d.]+) MiB", log)[1])
    training_run.train(*arguments, f"train.memory={(unlimited_mib - 40) / 1024}")
    limited = read_resolved_recipe(training_run)["train"]
    assert (limited["micro_batch"], limited["recompute"]) == (8, False)
    training_run.train(*arguments[:2], "train.steps=2")
    assert read_resolved_recipe(training_run)["train"]["micro_batch"] == 8

    message = training_run.train(
        *arguments, "--restart", "train={memory: 0.01, recompute: false}", status=2
    )
    one_sequence_mib = float(re.search(r"needs ([\d.]+) MiB", message.stderr)[1])
    training_run.train(*arguments, "--restart", f"train.memory={(one_sequence_mib - 1) / 1024}")
    assert read_resolved_recipe(training_run)["train"]["recompute"] is True
    first = training_run.read_metrics(training_run.directory / "unlimited")[0]
    assert training_run.read_metrics()[0]["grad_norm"] == pytest.approx(
        first["grad_norm"], rel=1e-5
    )


def test_eval_memory_is_independent_of_dataset_size(tmp_path):
    save_random_gpt2(tmp_path / "model", vocab_size=5000)

    def measure_peak(count):
        data = write_jsonl(tmp_path / f"{count}.jsonl", make_sentences(count))
        return measure_peak_memory("eval", tmp_path / "model", "--tokenizer=bytes", "--data", data)

    assert measure_peak(10_000) < 1.15 * measure_peak(100)


def test_the_demo_learns_in_any_directory_and_shows_a_progress_bar(tmp_path):
    reader, terminal = pty.openpty()
    command = [BIN / "tandem", "train", ROOT / "recipes/demo.yaml", "train.steps=150"]
    process = subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=terminal)
    os.close(terminal)
    terminal_output = b""
    with (
        open(reader, "rb", buffering=0) as terminal_reader,
        pytest.raises(OSError, match="Input/output"),
    ):
        while True:
            terminal_output += terminal_reader.read(4096)
    sample, _ = process.communicate()
    assert process.returncode == 0
    assert re.search(rb"\[=+ +\] step \d+/150  loss", terminal_output)
    assert sample.startswith(b"// The ")
    first, last = read_jsonl(tmp_path / "runs/demo/validation.jsonl")
    assert last["sets"]["holdout"]["loss"] < 0.6 * first["sets"]["holdout"]["loss"]
    load_exported_model(tmp_path / "runs/demo/model")


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_export_in_16_bits(training_run, precision):
    training_run.train()
    run_program(
        "export", training_run.output, training_run.directory / "half", "--precision", precision
    )
    half, full = (
        load_exported_model(training_run.directory / "half"),
        load_exported_model(training_run.output / "model"),
    )
    assert str(half.dtype) == {"bf16": "torch.bfloat16", "fp16": "torch.float16"}[precision]
    assert half.lm_head.weight.equal(full.lm_head.weight.to(half.dtype))
    assert (
        "not an empty directory"
        in run_program("export", training_run.output, training_run.directory, status=2).stderr
    )


def test_bench_and_doctor(training_run):
    speed = json.loads(run_program("bench", training_run.recipe, "train.batch=3", "--json").stdout)
    assert speed["tokens_per_s"] * speed["step_s"] == pytest.approx(3 * 32)
    assert not training_run.output.exists()
    assert "a small model learns" in run_program("doctor").stdout


def test_the_option_reference_is_current():
    assert (
        run_program("train", "--options").stdout in (ROOT / "docs/reference/recipe.md").read_text()
    )
