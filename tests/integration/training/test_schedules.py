"""Schedules, early stopping, the first stage, and starting from another run."""

import json
import re
import shutil

import pytest
import torch
import transformers
from file_server import serve_files
from runs import DEVICE, make_sentences, read_jsonl, write_jsonl

LR = 1e-3


def read_learning_rates(training_run, output=None):
    return [line["lr"] for line in training_run.read_metrics(output)]


def make_optimizer():
    return torch.optim.SGD([torch.zeros(1)], LR)


def compute_expected_rates(name, step_count, steps, warmup=3, **options):
    """Returns the learning rates of transformers' scheduler `name`."""
    optimizer = make_optimizer()
    scheduler = transformers.get_scheduler(name, optimizer, warmup, steps, options)
    learning_rates = []
    for _ in range(step_count):
        learning_rates += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    return pytest.approx(learning_rates, rel=1e-9)


def assert_resumes_exactly(training_run, arguments, *steps, env=None):
    """Rolls the finished run back to each of `steps`, resumes it and compares the result."""
    uninterrupted = training_run.directory / "uninterrupted"
    training_run.output.rename(uninterrupted)
    for step in steps:
        shutil.rmtree(training_run.output, ignore_errors=True)
        shutil.copytree(
            uninterrupted, training_run.output, ignore=shutil.ignore_patterns("model", "best")
        )
        for checkpoint_step in training_run.list_checkpoint_steps():
            if checkpoint_step > step:
                shutil.rmtree(training_run.output / f"checkpoints/step-{checkpoint_step}")
        assert f"resuming from step {step}" in training_run.train(*arguments, env=env).stderr
        training_run.assert_same_run(uninterrupted)
        assert read_learning_rates(training_run) == read_learning_rates(training_run, uninterrupted)


@pytest.mark.parametrize(
    ("schedule", "name", "steps", "options"),
    [
        ("name: linear, steps: 11", "linear", 11, {}),
        ("name: cosine, steps: 30", "cosine", 30, {}),
        (
            "name: cosine_with_restarts, cycles: 2, steps: 13",
            "cosine_with_restarts",
            13,
            {"num_cycles": 2},
        ),
        ("name: polynomial, power: 2, end_lr: 1e-7, steps: 12", "polynomial", 12, {"power": 2}),
        ("name: inverse_sqrt", "inverse_sqrt", 15, {}),
        (
            "name: warmup_stable_decay, decay_share: 0.4",
            "warmup_stable_decay",
            15,
            {"num_decay_steps": 6, "decay_type": "linear"},
        ),
    ],
)
def test_schedules_match_transformers(training_run, schedule, name, steps, options):
    training_run.train(
        "train.steps=15", f"optimizer.lr={LR}", f"schedule={{warmup: 3, {schedule}}}"
    )
    assert read_learning_rates(training_run) == compute_expected_rates(name, 15, steps, **options)


def test_gpt3_schedule_stays_at_end_lr(training_run):
    training_run.train(
        "train.steps=12", f"optimizer.lr={LR}", "schedule={warmup: 2, steps: 8, end_lr: 1e-4}"
    )
    t = torch.arange(12, dtype=torch.float64)
    decay_fraction = (1 - torch.cos(torch.pi * (t - 2).clamp(0, 6) / 6)) / 2
    assert read_learning_rates(training_run) == pytest.approx(
        (LR * t.clamp(max=2) / 2 - (LR - 1e-4) * decay_fraction).tolist()
    )


@pytest.mark.parametrize(
    "options",
    [
        "name: adafactor, relative_step: true, scale_parameter: true",
        "name: lamb, bits: 8",
        "name: muon, lr_scaling: original, clip_value: 0.01",
    ],
)
def test_each_optimizer_learns_and_resumes_exactly(training_run, options):
    # The hidden size is large enough for 8-bit moments.
    arguments = [f"optimizer={{{options}}}", "checkpoint.every=3", "model.set.n_embd=128"]
    training_run.train(*arguments)
    first, *_, last = read_jsonl(training_run.output / "validation.jsonl")
    assert last["sets"]["holdout"]["loss"] < first["sets"]["holdout"]["loss"] - 0.03
    assert_resumes_exactly(training_run, arguments, 3)
    training_run.recipe = training_run.output / "recipe.yaml"
    assert "ended at step 6" in training_run.train().stderr


def test_adafactor_logs_its_relative_step_warmup(training_run):
    training_run.train("optimizer={name: adafactor, relative_step: true, warmup_init: true}")
    assert read_learning_rates(training_run) == pytest.approx([1e-6 * step for step in range(1, 7)])


@pytest.mark.parametrize(("mode", "threshold"), [("rel", 0.03), ("abs", 0.15)])
def test_plateau_schedule_matches_torch_and_resumes(training_run, mode, threshold):
    options = {"factor": 0.5, "patience": 1, "cooldown": 1}
    options |= {"threshold": threshold, "threshold_mode": mode}
    arguments = [f"schedule={options}", "schedule={name: plateau, warmup: 0, end_lr: 2e-4}"]
    arguments += [f"optimizer.lr={LR}", "train.steps=24", "eval.every=1"]
    arguments += ["checkpoint={every: 5, keep_last: 9, keep_best: false}"]
    training_run.train(*arguments)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(make_optimizer(), min_lr=2e-4, **options)
    expected = []
    for line in read_jsonl(training_run.output / "validation.jsonl")[1:]:
        expected += scheduler.get_last_lr()
        scheduler.step(line["sets"]["holdout"]["loss"])
    assert read_learning_rates(training_run) == expected
    assert set(expected) == {LR, LR / 2, LR / 4, 2e-4}
    assert_resumes_exactly(training_run, arguments, 10, 15)
    assert "the plateau follows" in training_run.train(*arguments, "eval.every=2", status=2).stderr


def test_early_stopping_resumes_and_patience_can_increase(training_run):
    # This text is unlike the training data, so its loss soon increases.
    other = write_jsonl(training_run.directory / "other.jsonl", ["the 0123456789 QWXZ"] * 4)
    arguments = [f"data.validation={other}", "train.steps=200", "eval={every: 2, patience: 3}"]
    arguments += ["checkpoint={every: 2, keep_last: 4}"]
    assert "ended early" in training_run.train(*arguments).stderr
    lines = read_jsonl(training_run.output / "validation.jsonl")[1:]
    best = min(lines, key=lambda line: line["sets"]["validation"]["loss"])["step"]
    assert training_run.read_metrics()[-1]["step"] == best + 6
    assert_resumes_exactly(training_run, arguments, best + 4, best + 6)
    training_run.train(*arguments, "eval.patience=4")
    assert training_run.read_metrics()[-1]["step"] >= best + 8


def test_the_first_stage_has_separate_batch_size_length_and_lr(training_run):
    arguments = ["first_stage={share: 0.45, batch: 12, length: 8}", "train.steps=10"]
    arguments += [f"optimizer.lr={LR}", "schedule={name: linear, warmup: 2}"]
    arguments += ["checkpoint={every: 2, keep_last: 9}"]
    assert "the first 4 of 12 x 8 tokens" in training_run.train(*arguments).stderr
    tokens = [0] + [line["tokens"] for line in training_run.read_metrics()]
    assert torch.tensor(tokens).diff().tolist() == 4 * [96] + 6 * [128]
    unscaled = [
        rate / (3 if step < 4 else 1) for step, rate in enumerate(read_learning_rates(training_run))
    ]
    assert unscaled == compute_expected_rates("linear", 10, 10, warmup=2)
    assert_resumes_exactly(training_run, arguments, 2, 4, 6)
    training_run.train(*arguments, "train.steps=20")
    assert training_run.read_metrics()[-1]["tokens"] == 4 * 96 + 16 * 128


def test_the_second_stage_continues_at_the_first_stages_data_position(training_run):
    arguments = ["optimizer.lr=0", "model.dropout=0", "data.shuffle=false"]
    training_run.train(*arguments, f"output={training_run.directory / 'plain'}")
    training_run.train(*arguments, "first_stage={share: 0.5, batch: 16, length: 8}")
    losses = [
        [line["loss"] for line in training_run.read_metrics(run)]
        for run in (None, training_run.directory / "plain")
    ]
    assert losses[0][3:] == pytest.approx(losses[1][3:], abs=1e-6)
    assert losses[0][:3] != pytest.approx(losses[1][:3], abs=1e-6)


def test_records_in_two_stages_print_their_examples_and_resume(training_run):
    record = json.dumps({"prompt": "abc", "completion": "defg"})
    training_run.corpus.write_text(f"{record}\n" * 120)
    arguments = ["data={objective: completion, holdout: 0}", "checkpoint.every=2"]
    arguments.append("first_stage={share: 0.5, batch: 3, length: 16}")
    log = training_run.train(*arguments).stderr
    # Each record has seven inputs.
    assert re.findall(r"about ([\d.]+) examples per step", log) == ["16.0", "6.0"]
    assert [line["tokens"] for line in training_run.read_metrics()][2:4] == [7 * 18, 7 * (18 + 16)]
    assert_resumes_exactly(training_run, arguments, 2)


def test_a_mixture_of_remote_shards_resumes_without_the_earlier_ones(training_run):
    texts = {f"{shard}.jsonl": make_sentences(6, shard) for shard in range(20)}
    files = {
        name: write_jsonl(training_run.directory / name, texts[name]).read_bytes() for name in texts
    }
    with serve_files(files) as server:
        mixture = {"far": [f"{server.url}/{name}" for name in files], "near": "$RECIPE_DIR/0.jsonl"}
        arguments = [f"data.mixture={mixture}", "data.weights={far: 3, near: 1}", "data.holdout=0"]
        arguments += ["data.shuffle=false", "train.steps=12", "checkpoint.every=10"]
        training_run.train(*arguments)
        assert "3.jsonl" in server.downloads
        server.downloads.clear()
        assert_resumes_exactly(
            training_run, arguments, 10, env={"TANDEM_CACHE": str(training_run.directory / "empty")}
        )
        assert server.downloads
        assert "3.jsonl" not in server.downloads


def test_auxiliary_loss_terms_are_logged(training_run):
    settings = "model_type: gptj, n_embd: 16, n_head: 2, n_layer: 1, rotary_dim: 4, z_loss: 0.01"
    training_run.train(f"model={{config: '', set: {{{settings}}}}}", "tokenizer=bytes")
    first = training_run.read_metrics()[0]
    # Logits near 0 make both the cross-entropy and z about log(257).
    assert first["last_loss"] == pytest.approx(5.55, abs=0.3)
    assert first["z_loss"] == pytest.approx(0.01 * 5.55**2, rel=0.2)


def test_start_reset_resets_each_state_independently(training_run):
    arguments = [f"optimizer.lr={LR}", "schedule={name: linear, warmup: 2, steps: 9}"]
    source = training_run.directory / "source"
    training_run.train(*arguments, "checkpoint.every=3", f"output={source}")
    source_metrics = training_run.read_metrics(source)
    arguments.append(f"start.from={source / 'checkpoints/step-3'}")

    def start_from_checkpoint(reset, *extra_arguments):
        training_run.train(*arguments, f"start.reset={reset}", "--restart", *extra_arguments)
        return {
            key: [line[key] for line in training_run.read_metrics()]
            for key in ("step", "lr", "loss")
        }

    def approx_losses(losses):
        return pytest.approx(losses, abs=0 if DEVICE == "cpu" else 1e-3)

    no_reset = start_from_checkpoint("[]")
    assert no_reset["step"] == [4, 5, 6]
    assert no_reset["lr"] == [line["lr"] for line in source_metrics[3:]]
    assert no_reset["loss"] == approx_losses([line["loss"] for line in source_metrics[3:]])

    assert start_from_checkpoint("step", "train.steps=3") == no_reset | {
        "step": [1, 2, 3],
        "loss": approx_losses(no_reset["loss"]),
    }

    optimizer_reset = start_from_checkpoint("optimizer")
    assert (optimizer_reset["lr"], optimizer_reset["loss"][0]) == (
        no_reset["lr"],
        approx_losses(no_reset["loss"][0]),
    )
    assert optimizer_reset["loss"][1] != no_reset["loss"][1]

    schedule_reset = start_from_checkpoint("schedule")
    assert (schedule_reset["step"], schedule_reset["loss"][0]) == (
        no_reset["step"],
        approx_losses(no_reset["loss"][0]),
    )
    assert schedule_reset["lr"] == [line["lr"] for line in source_metrics[:3]]

    data_reset = start_from_checkpoint("data")
    assert (data_reset["step"], data_reset["lr"]) == (no_reset["step"], no_reset["lr"])
    assert data_reset["loss"][0] != no_reset["loss"][0]


def test_a_run_resumes_after_start_from_is_deleted(training_run):
    source = training_run.directory / "source"
    training_run.train(f"output={source}")
    arguments = [f"start.from={source}", "checkpoint.every=2"]
    assert "add step to start.reset" in training_run.train(*arguments, status=2).stderr
    write_jsonl(training_run.corpus, make_sentences(200, seed=1))
    arguments += ["optimizer.name=lamb", "start.reset=[step, schedule]"]
    assert "add optimizer to start.reset" in training_run.train(*arguments, status=2).stderr
    arguments.append("start.reset=[step, schedule, optimizer]")
    assert "add data to start.reset" in training_run.train(*arguments, status=2).stderr
    assert not training_run.output.exists()
    arguments.append("start.reset=[step, schedule, optimizer, data]")
    training_run.train(*arguments)
    shutil.rmtree(source)
    assert_resumes_exactly(training_run, arguments, 4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["optimizer={clip_norm: 1, clip_value: 1}"], "are both set"),
        (["optimizer.debias=false"], "optimizer.debias is false, which has no effect"),
        (["optimizer={name: adafactor, bits: 8}"], "Adafactor has no such moments"),
        (["optimizer={name: adafactor, warmup_init: true}"], "needs optimizer.relative_step"),
        (["optimizer={name: adafactor, relative_step: true}", "schedule.warmup=1"], "replaces"),
        (["schedule.power=2"], "needs schedule.name: polynomial"),
        (["schedule.name=plateau", "data.holdout=0"], "set data.validation"),
        (["eval={patience: 2, every: 0}"], "set eval.every above 0"),
        (["first_stage.batch=2"], "needs first_stage.share"),
        (["first_stage={share: 0.5, batch: 2}", "train.epochs=1"], "length with train.steps"),
        (["first_stage={share: 0.5, length: 65}"], "first_stage.length is 65"),
        (
            [
                "first_stage={share: 0.5, batch: 9999}",
                "train={micro_batch: 9999, memory: 0.2, device: cpu}",
            ],
            "9999 sequences",
        ),
        (["start.reset=step"], "needs start.from"),
        (["start={from: nowhere, reset: lr}"], "choose from optimizer, schedule, step, data"),
        (["start.from=nowhere"], "nowhere is not a complete checkpoint"),
    ],
)
def test_conflicting_settings_are_rejected(training_run, arguments, message):
    assert message in training_run.train(*arguments, status=2).stderr
    assert not training_run.output.exists()
