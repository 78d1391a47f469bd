"""GPU-only features, and model sizes that are too slow on a CPU."""

import json
import statistics

import pytest
from program import ROOT
from runs import DEVICE, make_sentences, write_jsonl

pytestmark = pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")


def test_lower_precisions_match_fp32_on_full_size_gpt2(training_run):
    training_run.config.write_text(json.dumps({"model_type": "gpt2", "vocab_size": 50257}))
    write_jsonl(
        training_run.corpus, [" ".join(make_sentences(1 + seed % 99, seed)) for seed in range(300)]
    )
    arguments = [
        "data={length: 1024, holdout: 0}",
        "train={steps: 10, batch: 8}",
        "tokenizer=bytes",
    ]
    arguments += ["model.dropout=0", "optimizer.lr=3e-5", "checkpoint.every=0"]

    def train_losses(*precision):
        output = training_run.directory / "-".join(precision)
        training_run.train(
            *arguments, *(f"train.{setting}" for setting in precision), f"output={output}"
        )
        return [line["loss"] for line in training_run.read_metrics(output)]

    expected = train_losses("precision=fp32")
    assert expected[-1] < expected[0] - 2
    for precision in (["precision=bf16"], ["precision=fp16"], ["precision=fp32", "tf32=true"]):
        actual = train_losses(*precision)
        assert actual != expected and actual == pytest.approx(expected, abs=5e-3), precision


def test_200_steps_of_bf16_end_at_the_loss_of_fp32(training_run):
    """All of GPT-2's layers, on the text of the docs and the sources."""
    training_run.config.write_text(json.dumps({"model_type": "gpt2", "vocab_size": 50257}))
    settings = [
        f"data={{train: [{ROOT}/docs, {ROOT}/src/tandem/**/*.cpp], length: 1024, holdout: 0}}",
        "data.parse_special_tokens=false",
    ]
    settings += ["train={steps: 200, batch: 4}", "tokenizer=bytes", "model.dropout=0"]
    settings += ["optimizer.lr=1e-4", "schedule.warmup=20", "checkpoint.every=0"]
    means = {}
    for precision in ("fp32", "bf16"):
        output = training_run.directory / precision
        training_run.train(*settings, f"train.precision={precision}", f"output={output}")
        means[precision] = statistics.mean(
            line["loss"] for line in training_run.read_metrics(output)[-10:]
        )
    print(means)
    assert means["fp32"] < 3.5 and means["bf16"] == pytest.approx(means["fp32"], rel=5e-3)


def test_cuda_graphs_match_eager_execution(training_run):
    common = ["model.dropout=0", "train={steps: 12, batch: 4, micro_batch: 2}", "eval.every=4"]
    eager = training_run.train(
        *common, "train.cuda_graphs=false", f"output={training_run.directory / 'plain'}"
    )
    assert "CUDA graph" not in eager.stderr and "CUDA graph" in training_run.train(*common).stderr
    training_run.assert_same_run(training_run.directory / "plain")


def test_out_of_memory_error_suggests_a_fix(training_run):
    memory_limit = {"PYTORCH_CUDA_ALLOC_CONF": "per_process_memory_fraction:0.0005"}
    assert (
        "Lower train.micro_batch"
        in training_run.train("train.batch=4096", env=memory_limit, status=1).stderr
    )
