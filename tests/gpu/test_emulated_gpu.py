"""`tandem train` on the CPU emulation of the CUDA back end, against the CPU back end."""

import itertools
import json
import random

import pytest
from program import BIN, ROOT, run_program

pytestmark = pytest.mark.skipif(
    not (BIN / "tandem_emulated").exists(), reason="a CUDA build has no emulated GPU"
)

# An MLP matrix has 65,536 values, the minimum for 8-bit moments.
GPT = {"n_embd": 64, "n_head": 2, "n_layer": 1, "n_inner": 1024}
DECODER = {
    "hidden_size": 64,
    "intermediate_size": 1024,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
}
MESH = {"block": "gated", "norm": "rmsnorm", "position_embedding": "t5", "z_loss": 1e-3}
FAMILIES = {
    "gpt2": GPT,
    "gptj": GPT | {"rotary_dim": 16},
    "mesh_gptj": GPT | MESH,
    "llama": DECODER | {"num_key_value_heads": 1},
    "qwen2": DECODER | {"num_key_value_heads": 2},
    "qwen3": DECODER | {"num_key_value_heads": 2, "head_dim": 16},
    "t5": {"d_model": 64, "d_ff": 1024, "d_kv": 16, "num_heads": 2, "num_layers": 1},
    "albert": DECODER | {"embedding_size": 16},
    "lean_albert": DECODER | {"embedding_size": 16},
    "dalle": DECODER
    | {
        "num_hidden_layers": 2,
        "head_dim": 16,
        "text_length": 12,
        "image_side": 4,
        "image_codes": 30,
    },
}
OPTIMIZERS = [
    ("adamw", 32),
    ("adamw", 8),
    ("adafactor", 32),
    ("lamb", 32),
    ("lamb", 8),
    ("muon", 32),
    ("muon", 8),
]
TOLERANCES = {"fp32": 2e-5, "bf16": 1.2e-2, "fp16": 2e-3}


def list_cases():
    """Each family and each optimizer, with and without LoRA. The precisions alternate."""
    for lora_rank in (0, 4):
        choices = zip(FAMILIES, itertools.cycle(OPTIMIZERS))
        for index, (family, optimizer) in enumerate(choices):
            precision = list(TOLERANCES)[(index + lora_rank) % 3]
            if family == "t5" and precision == "fp16":
                precision = "bf16"
            if family != "dalle" or lora_rank == 0:
                yield family, lora_rank, *optimizer, precision


def configure_model(training_run, family):
    """Returns the settings for a small model that trains on the licence's text."""
    training_run.config.write_text(
        json.dumps({"model_type": family, "vocab_size": 257, **FAMILIES[family]})
    )
    paragraphs = [" ".join(text.split()) for text in (ROOT / "LICENSE").read_text().split("\n\n")]
    rng = random.Random(0)
    records = [
        {"caption": text, "code": rng.choices(range(30), k=16)}
        if family == "dalle"
        else {"text": text}
        for text in paragraphs
    ]
    training_run.corpus.write_text("".join(json.dumps(record) + "\n" for record in records))
    length = "auto" if family == "dalle" else 48
    return [
        *("tokenizer=bytes", f"data={{length: {length}, holdout: 0}}", "model.dropout=0"),
        *("train={steps: 4, batch: 2}", "schedule.warmup=0", "checkpoint.every=0"),
    ]


def train_emulated(training_run, *settings, **environment):
    environment["OMP_NUM_THREADS"] = "1"
    completed = training_run.train(
        *settings, "train.device=cuda", program="tandem_emulated", env=environment
    )
    assert "emulated GPU" in completed.stderr
    assert "reference implementation" not in completed.stderr
    return completed.stderr


def assert_same_as_cpu(training_run, settings, tolerance):
    training_run.train(*settings, "train.device=cpu", f"output={training_run.directory / 'cpu'}")
    for actual, expected in zip(
        training_run.read_metrics(),
        training_run.read_metrics(training_run.directory / "cpu"),
        strict=True,
    ):
        assert actual["loss"] == pytest.approx(expected["loss"], rel=tolerance)
        assert actual["grad_norm"] == pytest.approx(expected["grad_norm"], rel=5 * tolerance)


@pytest.mark.parametrize(
    ("family", "lora_rank", "optimizer", "bits", "precision"), list(list_cases())
)
def test_every_family_and_optimizer_matches_the_cpu(
    training_run, family, lora_rank, optimizer, bits, precision
):
    settings = [
        *configure_model(training_run, family),
        f"lora.rank={lora_rank}",
        f"train.precision={precision}",
    ]
    settings.append(f"optimizer={{name: {optimizer}, bits: {bits}, lr: 1e-3}}")
    log = train_emulated(training_run, *settings)
    assert "kernel check" not in log
    assert ("CUDA graph" in log) == (family != "dalle")
    assert_same_as_cpu(training_run, settings, TOLERANCES[precision])


@pytest.mark.parametrize(("capability", "precision"), [("75", "fp16"), ("86", "bf16")])
def test_older_gpus_train_and_generate(training_run, capability, precision):
    settings = [
        *configure_model(training_run, "qwen2"),
        f"train.precision={precision}",
        "sample.tokens=5",
    ]
    assert "kernel check" not in train_emulated(
        training_run, *settings, TANDEM_EMULATED_CAPABILITY=capability
    )
    assert_same_as_cpu(training_run, settings, TOLERANCES[precision])


@pytest.mark.parametrize("family", ["qwen3", "t5"])
def test_generation_matches_the_cpu(training_run, family):
    training_run.train(*configure_model(training_run, family), "train.device=cpu")
    command = [
        "generate",
        training_run.output,
        "--prompt=The",
        "--prompt=A licence",
        "--greedy",
        "--json",
    ]
    command += ["--max-tokens=6", "--precision=fp32"]
    completed = run_program(*command, program="tandem_emulated")
    assert completed.stdout == run_program(*command, "--device=cpu").stdout
    assert "reference implementation" not in completed.stderr


def test_a_sharded_vocabulary_and_head_norms_match_the_cpu(training_run):
    settings = [*configure_model(training_run, "qwen3"), "train.precision=fp32"]
    train_emulated(training_run, *settings, "parallel={processes: 2, tensor: 2}")
    assert_same_as_cpu(training_run, settings, TOLERANCES["fp32"])


def test_a_wrong_kernel_is_replaced_by_the_next_implementation(training_run):
    settings = [*configure_model(training_run, "llama"), "train.precision=bf16"]
    log = train_emulated(training_run, *settings, TANDEM_EMULATED_CUDNN_FAULT="wrong-gradient")
    [warning] = [line for line in log.splitlines() if "kernel check" in line]
    assert "'cudnn: bf16 attention" in warning and " forward and 0.1" in warning
    assert_same_as_cpu(training_run, settings, TOLERANCES["bf16"])


def test_a_library_that_rounds_the_dropout_rate_is_replaced(training_run):
    settings = [*configure_model(training_run, "gpt2"), "model.dropout=0.1"]
    log = train_emulated(training_run, *settings, TANDEM_EMULATED_CUDNN_FAULT="coarse-dropout")
    assert log.count("fails the kernel check") == 1 and "not 0.1000" in log


def test_kernel_check_results_are_cached(training_run):
    settings, cache = configure_model(training_run, "gpt2"), training_run.directory / "cache"
    train_emulated(training_run, *settings, TANDEM_CACHE=str(cache))
    [file] = (cache / "kernel-checks").iterdir()
    verdicts = file.read_text()
    assert "cudnn: bf16 attention 2/2x32" in verdicts
    train_emulated(training_run, *settings, "--restart", TANDEM_CACHE=str(cache))
    assert file.read_text() == verdicts


def test_doctor_lists_each_op_with_its_error_and_throughput():
    rows = run_program("doctor", "--kernels").stdout.splitlines()[2:]
    for name in ("linear", "layer-norm", "rope", "attention", "cross-entropy", "adafactor"):
        assert any(f" {name}" in row for row in rows), name
    assert all(row.endswith(("GB/s", "TFLOP/s")) for row in rows)
