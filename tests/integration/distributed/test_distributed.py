"""Every layout of ranks trains the same model as a single process."""

import json
import os
import shutil

import pytest
import torch
from families import UNEVEN_CONFIGS
from program import DISABLED_COMPONENTS, ROOT, run_program
from runs import (
    DEVICE,
    LAYOUT_INDEPENDENT_DROPOUT,
    SMALL_GPT2,
    compute_relative_error,
    load_exported_model,
    load_weights,
    make_sentences,
    read_jsonl,
    save_random_gpt2,
    write_jsonl,
)
from safetensors.torch import load_file
from transformers import GPT2Config, GPT2LMHeadModel

pytestmark = pytest.mark.skipif("MPI" in DISABLED_COMPONENTS, reason="built without MPI")


def format_layout(data, tensor, sharded=True):
    return f"parallel={{processes: {data * tensor}, tensor: {tensor}, shard_optimizer: {sharded}}}"


def train_uneven_records(training_run, name, *arguments, family="gpt2", **options):
    """Trains on records of uneven length, with batch size 5, in float32 with dropout."""
    texts = [" ".join(make_sentences(1 + seed % 3, seed)) for seed in range(90)]
    records = [{"prompt": t[: i % 9], "completion": t, "text": t} for i, t in enumerate(texts)]
    training_run.corpus.write_text("".join(json.dumps(record) + "\n" for record in records))
    training_run.config.write_text('{"vocab_size": 259}')
    objective = "completion" if "gpt" in family else "auto"
    completed = training_run.train(
        *(f"model.set={UNEVEN_CONFIGS[family]}", LAYOUT_INDEPENDENT_DROPOUT, "tokenizer=bytes"),
        f"data={{length: 48, holdout: 0.2, objective: {objective}}}",
        f"train={{steps: 20, batch: 5, precision: fp32, device: {DEVICE}}}",
        *("optimizer.lr=1e-3", "schedule={name: constant, warmup: 0}", "eval.every=10"),
        *(f"output={training_run.directory / name}", *arguments),
        **options,
    )
    return training_run.directory / name, completed


def assert_runs_close(actual, expected, tolerance=1e-4):
    for file in ("metrics.jsonl", "validation.jsonl"):
        for a, b in zip(read_jsonl(actual / file), read_jsonl(expected / file), strict=True):
            if "sets" in a:
                a, b = (line["sets"]["holdout"] | {"perplexity": 0} for line in (a, b))
            else:
                assert a.pop("grad_norm") == pytest.approx(b.pop("grad_norm"), rel=10 * tolerance)
                del a["tokens_per_s"], b["tokens_per_s"]
            assert a == pytest.approx(b, abs=tolerance)
    a, b = load_weights(actual / "model"), load_weights(expected / "model")
    assert a.keys() == b.keys()
    flat = [torch.cat([tensors[name].flatten() for name in b]) for tensors in (a, b)]
    assert compute_relative_error(*flat) < 10 * tolerance
    losses = [
        [line["loss"] for line in read_jsonl(f / "metrics.jsonl")] for f in (actual, expected)
    ]
    print(
        f"{actual.name}: losses within {max(abs(x - y) for x, y in zip(*losses, strict=True)):.1e}"
    )


def test_losses_are_independent_of_the_layout(training_run):
    single_process, _ = train_uneven_records(training_run, "single")
    for shape in [
        (2, 1),
        (2, 1, False),
        (1, 2),
        (2, 2),
        (2, 2, False),
        (3, 1),
        (3, 1, False),
        (1, 3),
    ]:
        assert_runs_close(
            train_uneven_records(training_run, str(shape), format_layout(*shape))[0], single_process
        )


@pytest.mark.parametrize(
    ("family", "optimizer"),
    [
        ("gptj", "{name: muon}"),
        ("t5", "{name: adafactor, scale_parameter: true}"),
        ("albert", "{name: lamb}"),
        ("qwen3", "{name: adamw}"),
        ("lean_albert", "{clip_value: 0.01}"),
    ],
)
def test_each_family_and_optimizer_resumes_on_another_layout(training_run, family, optimizer):
    common = [f"optimizer={optimizer}"]
    single_process, _ = train_uneven_records(training_run, "single", *common, family=family)
    for steps, extra_arguments in (
        (10, [format_layout(2, 2), "train.recompute=true"]),
        (20, [format_layout(2, 2, False)]),
    ):
        resumed, _ = train_uneven_records(
            training_run, "moved", *common, f"train.steps={steps}", *extra_arguments, family=family
        )
    assert_runs_close(resumed, single_process)


@pytest.mark.parametrize("family", ["gpt2", "qwen3"])
def test_adapters_resume_on_another_layout(training_run, family):
    common = ["lora={rank: 3, train: ln_f}" if family == "gpt2" else "lora.rank=3"]
    single_process, _ = train_uneven_records(training_run, "single", *common, family=family)
    for steps, extra_arguments in ((10, format_layout(2, 2)), (20, format_layout(1, 3))):
        resumed, _ = train_uneven_records(
            training_run, "moved", *common, f"train.steps={steps}", extra_arguments, family=family
        )
    assert_runs_close(resumed, single_process)


def test_8_bit_moments_do_not_depend_on_the_layout(training_run):
    common = ["optimizer.bits=8", "model.set.n_inner=1400", "train.steps=10"]
    single_process, _ = train_uneven_records(training_run, "single", *common)
    ranks, _ = train_uneven_records(training_run, "ranks", *common, format_layout(2, 2))
    assert_runs_close(ranks, single_process)
    files = (ranks / "checkpoints/step-10").glob("optimizer-*")
    assert any(x.dtype == torch.uint8 for file in files for x in load_file(file).values())


def test_a_checkpoint_resumes_on_any_layout(training_run):
    single_process, _ = train_uneven_records(training_run, "single")
    first, _ = train_uneven_records(training_run, "first", format_layout(2, 2), "train.steps=10")
    assert len(list((first / "checkpoints/step-10").glob("*-of-00004.safetensors"))) == 8
    load_exported_model(first / "checkpoints/step-10")
    for shape in [(1, 1), (3, 1)]:
        shutil.copytree(first, training_run.directory / str(shape), symlinks=True)
        resumed, completed = train_uneven_records(training_run, str(shape), format_layout(*shape))
        assert "resuming from step 10" in completed.stderr
        assert_runs_close(resumed, single_process)
        load_exported_model(resumed / "model")


def test_the_format_2_fixture_resumes(training_run):
    fixture_directory = ROOT / "tests/fixtures/checkpoints/format-2"
    shutil.copytree(fixture_directory / "run", training_run.output)
    completed = run_program(
        "train",
        "recipe.yaml",
        f"output={training_run.output}",
        "parallel={processes: 1, tensor: 1}",
        "train.device=cpu",
        cwd=fixture_directory,
    )
    assert "resuming from step 3" in completed.stderr
    for actual, expected in zip(
        training_run.read_metrics(),
        read_jsonl(fixture_directory / "expected-metrics.jsonl"),
        strict=True,
    ):
        assert actual["loss"] == pytest.approx(expected["loss"], abs=1e-4)


def test_ranks_load_shards_of_a_resized_model_and_generate(training_run):
    save_random_gpt2(training_run.directory / "start", n_head=3, tie_word_embeddings=False)
    common = [
        f"model.from={training_run.directory / 'start'}",
        "tokenizer=bytes",
        "model.special_tokens=[<a>, <b>]",
    ]
    common += ["train.precision=fp32", "train.batch=1", "sample={prompt: the, tokens: 20}"]
    single_process = training_run.train(*common, f"output={training_run.directory / 'single'}")
    # Two ranks get no sequence.
    assert training_run.train(*common, format_layout(2, 2)).stdout == single_process.stdout
    assert_runs_close(training_run.output, training_run.directory / "single")


def test_mixed_precision_compute_and_communication(training_run):
    single_process, _ = train_uneven_records(training_run, "single")
    for sharded, precision in ((True, "bf16"), (False, "bf16"), (True, "fp16")):
        extra_arguments = [
            format_layout(2, 2, sharded),
            "parallel.transport=bf16",
            f"train.precision={precision}",
        ]
        assert_runs_close(
            train_uneven_records(training_run, f"{sharded}-{precision}", *extra_arguments)[0],
            single_process,
            tolerance=5e-3,
        )


def test_a_non_finite_value_on_one_rank_skips_the_step_on_all(training_run):
    """Only the second of two sequences contains the token whose embedding is NaN."""
    model = save_random_gpt2(training_run.directory / "start", tie_word_embeddings=False)
    model.transformer.wte.weight.data[ord("!")] = float("nan")
    model.save_pretrained(training_run.directory / "start")
    write_jsonl(training_run.corpus, ["a" * 32, "!" * 32, "b" * 32, "c" * 32])
    training_run.train(
        *(f"model.from={training_run.directory / 'start'}", "tokenizer=bytes", format_layout(2, 1)),
        *("data={shuffle: false, holdout: 0}", "train={steps: 2, batch: 2}"),
    )
    assert [line.get("skipped", False) for line in training_run.read_metrics()] == [True, False]
    nan_count = sum(
        value.isnan().sum() for value in load_weights(training_run.output / "model").values()
    )
    assert nan_count == model.config.n_embd


def test_invalid_layouts_are_rejected(training_run):
    for shape, message in [
        ("{processes: 3, tensor: 2}", "does not divide the number of ranks, 3"),
        ("{processes: 3, tensor: 3}", "has only 2 heads to shard"),
    ]:
        assert training_run.train(f"parallel={shape}", status=2).stderr.count(message) == 1
    assert not training_run.output.exists()


def test_a_dry_run_needs_no_tokenizer_and_rejects_invalid_settings(training_run):
    settings = ["--dry-run", "train.device=cuda", "model.set.vocab_size=50257"]
    assert "within 80.0 GiB" in training_run.train(*settings).stdout
    assert "does not fit" in training_run.train(*settings, "train.memory=0.5", status=2).stdout
    assert "int8" in training_run.train(*settings, "train.precision=int8", status=2).stderr


def test_a_dry_run_allocates_and_writes_nothing(training_run):
    shape = {"n_embd": 4096, "n_head": 16, "n_layer": 40}
    with torch.device("meta"):
        count = GPT2LMHeadModel(GPT2Config(**SMALL_GPT2 | shape)).num_parameters()

    def get_optimizer_gib(ranks):
        completed = training_run.train(
            f"model.set={json.dumps(shape)}",
            format_layout(ranks, 1),
            "--dry-run",
            "train.memory=500",
        )
        assert f"{count:,} parameters" in completed.stdout
        return float(completed.stdout.split("optimizer ")[1].split(" GiB")[0])

    assert get_optimizer_gib(1) == pytest.approx(8 * count / 2**30, abs=0.1)
    assert get_optimizer_gib(8) == pytest.approx(get_optimizer_gib(1) / 8, abs=0.1)
    assert not training_run.output.exists()


def test_ranks_checkpoint_to_a_bucket_and_resume_from_it(training_run, bucket):
    """Each launch has a new cache, as on hosts that share no disk."""
    single_process, _ = train_uneven_records(training_run, "single")

    def train_with_cache(cache, *arguments):
        env = bucket.env | {"TANDEM_CACHE": str(training_run.directory / cache)}
        extra_arguments = [
            f"output={bucket.address}",
            "checkpoint={every: 5, keep_last: 2, keep_best: false}",
        ]
        return train_uneven_records(training_run, "unused", *extra_arguments, *arguments, env=env)[
            1
        ].stderr

    train_with_cache("first", format_layout(2, 1), "train.steps=10")
    # The partial checkpoint that a kill during a save leaves.
    bucket.write("checkpoints/step-15/model-00001-of-00007.safetensors", b"partial")
    corrupt = "checkpoints/step-10/model-00002-of-00002.safetensors"
    bucket.write(corrupt, bucket.read(corrupt)[:-1] + b"?")
    log = train_with_cache("second", format_layout(1, 2), "--allow-changes")
    assert "step-10 is corrupt" in log
    assert "resuming from step 5" in log

    for key in bucket.list():
        (training_run.output / key).parent.mkdir(parents=True, exist_ok=True)
        (training_run.output / key).write_bytes(bucket.read(key))
    assert_runs_close(training_run.output, single_process)
    names = sorted(path.name for path in (training_run.output / "checkpoints").iterdir())
    assert names == ["step-10.damaged-1", "step-15", "step-20"]
    assert not list(training_run.output.glob("checkpoints/step-15/*-of-00007*"))

    assert "previous-1" in train_with_cache("third", "--restart", "train.steps=1")
    assert "previous-1/checkpoints/step-20/state.json" in bucket.list()
    assert "checkpoints/step-20/state.json" not in bucket.list()


def test_rotation_on_two_ranks_keeps_the_newest_and_the_best(training_run):
    """Step 90 sorts after step 100 by name, and here also by modification time."""
    other = write_jsonl(training_run.directory / "other.jsonl", ["the 0123456789 QWXZ"] * 4)
    common = [
        format_layout(2, 1),
        "checkpoint={every: 10, keep_last: 1}",
        f"data.validation={other}",
    ]
    training_run.train(*common, "schedule={name: constant, warmup: 0}", "train.steps=90")
    best = int((training_run.output / "best").resolve().name[5:])
    for path in training_run.output.glob("checkpoints/step-90/**"):
        os.utime(path, (0, 4e9))
    training_run.train(*common, "schedule={name: constant, warmup: 0}", "train.steps=100")
    assert best < 90
    assert training_run.list_checkpoint_steps() == [best, 100]
