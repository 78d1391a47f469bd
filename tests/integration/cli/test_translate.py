"""`tandem translate`, and the recipes of the scripts' full-size runs."""

import json
import os
import pty
import shlex

import pytest
import yaml
from program import ROOT, run_program
from runs import make_sentences, read_jsonl, write_jsonl

GPTJ_6B = {
    **{"layers": 28, "d_model": 4096, "n_heads": 16, "n_vocab": 50400, "seq": 2048},
    **{"norm": "layernorm", "pe": "rotary", "pe_rotary_dims": 64},
    **{"tpu_size": 256, "cores_per_replica": 8, "per_replica_batch": 1},
    **{"gradient_accumulation_steps": 16, "warmup_steps": 3000, "anneal_steps": 300000},
    **{"lr": 1.2e-4, "end_lr": 1.2e-5, "weight_decay": 0.1, "total_steps": 350000},
    **{"bucket": "models", "model_dir": "gptj-6b", "name": "6B", "comment": ""},
    "train_set": "pile.train.index",
    "val_set": {"pile": "pile.val.index", "owt": "openwebtext2_new_inputs.val.index"},
    "eval_harness_tasks": ["lambada", "piqa", "hellaswag", "winogrande", "mathqa", "pubmedqa"],
    **{"val_batches": 100, "val_every": 500, "ckpt_every": 500, "keep_every": 10000},
}
T5 = "--devices 2 run_t5_pretraining.py --data_path d --model_path out"
STORIES = "--devices 3 train_dist_apex.py"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_config()


def write_config(**changes):
    with open("6B.json", "w") as file:
        json.dump({k: v for k, v in (GPTJ_6B | changes).items() if v is not None}, file)


def translate(command, *extra_arguments):
    """Returns the recipe and the warnings."""
    completed = run_program("translate", *shlex.split(command), *extra_arguments)
    assert all(f"# - {note}\n" in completed.stdout for note in completed.stderr.splitlines())
    return yaml.safe_load(completed.stdout), completed.stderr


def load_shipped_recipe(name):
    return yaml.safe_load((ROOT / "recipes" / f"{name}.yaml").read_text())


def test_gptj():
    recipe, notes = translate("python3 train.py --tpu a --tpu_region=b --pre --new --conf 6B.json")
    assert recipe == load_shipped_recipe("gptj-6b")
    for name in ["--tpu,", "--tpu_region", "--preemptible", "--new", "python3", "bucket", "name"]:
        assert name in notes
    assert translate("--devices 8 -- train.py --config 6B.json")[0]["train"]["batch"] == 16


@pytest.mark.parametrize(
    ("version", "changes", "expected"),
    [
        (1, {"pe_rotary_dims": None}, {"rotary_dim": 256}),
        (1, {"pe": "t5", "d_head": 32}, {"position_embedding": "t5", "rotary_dim": None}),
        (2, {"pe": "t5", "d_head": 128}, {"position_embedding": "rotary", "head_dim": 128}),
    ],
)
def test_gptj_variants(version, changes, expected):
    write_config(**changes)
    model = translate(f"train.py --config 6B.json --version {version}")[0]["model"]["set"]
    assert {key: model.get(key) for key in expected} == expected
    assert model["block"] == ("gated" if version == 2 else "parallel")


def test_each_key_of_the_config_that_is_not_mapped_is_reported():
    extra = {"early_cast": True, "bf16_optimizer": True, "d_head": 8, "x": 1}
    write_config(**extra)
    _, notes = translate("train.py --config 6B.json")
    unmapped = {"bucket", "name", "comment", "cores_per_replica", *extra}
    assert {key for key in GPTJ_6B | extra if f'"{key}"' in notes} == unmapped


def test_a_wandb_project_gets_the_run_name_and_notes():
    write_config(wandb_project="p", comment="a: b")
    recipe, _ = translate("train.py --config 6B.json")
    assert recipe["log"]["wandb"] == {"project": "p", "name": "6B", "notes": "a: b"}


def test_t5():
    recipe, notes = translate(
        "CUDA_VISIBLE_DEVICES=0,1,2,3 horovodrun --gloo -np 4 python run_t5_pretraining.py "
        "--batch_size 8 --gradient_accumulation_steps 4 --save_interval 75000 --log_interval 500 "
        "--iters 1000000 --data_path data/shards --model_path runs/t5-base --input_seq_len 512 "
        "--target_seq_len 192 --lr 5e-05 --weight_decay 1e-05"
    )
    assert recipe == load_shipped_recipe("t5-base") | {"tokenizer": "google-t5/t5-base"}
    assert "its weights are not loaded" in notes


@pytest.mark.parametrize(
    ("flags", "section", "expected"),
    [
        ("", "optimizer", {"name": "adamw", "weight_decay": 0, "clip_norm": 0}),
        ("--fp16 --iters=9", "train", {"steps": 9, "batch": 2, "precision": "auto"}),
        ("--fp16 False --batch 3", "train", {"steps": 1, "batch": 6, "precision": "fp32"}),
        (
            "--optimizer Adafactor --relative_step --warmup_init --clip_grad_value 2",
            "optimizer",
            {"name": "adafactor", "weight_decay": 0, "clip_norm": 0, "clip_value": 2}
            | {"scale_parameter": False, "relative_step": True, "warmup_init": True},
        ),
        (
            "--lr_scheduler polynomial --num_warmup_steps 5 --num_training_steps 70",
            "schedule",
            {"name": "polynomial", "warmup": 5, "steps": 70, "end_lr": 1e-7},
        ),
        ("--lr_scheduler constant --num_w 5", "schedule", {"name": "constant", "warmup": 0}),
        (
            "--lr_scheduler constant_with_warmup --num_w 5",
            "schedule",
            {"name": "constant", "warmup": 5},
        ),
        (
            "--valid_data_path v --use_lr_drop --lr_drop_patience 3 --lr_drop_min_lr 1e-6",
            "schedule",
            {"name": "plateau", "warmup": 0, "factor": 0.1, "patience": 3, "threshold": 1e-4}
            | {"threshold_mode": "rel", "cooldown": 0, "end_lr": 1e-6},
        ),
        (
            "--valid_data_path v --log_interval 7 --early_stopping_patience 2",
            "eval",
            {"every": 7, "limit": 0, "patience": 3},
        ),
        (
            "--working_dir /w --model_cfg c.json --init_checkpoint /r/model_5.pth",
            "model",
            {"from": "/r/model_5.pth", "config": "/w/c.json"},
        ),
    ],
)
def test_t5_flags(flags, section, expected):
    assert translate(f"{T5} {flags}")[0][section] == expected


def test_ignored_t5_flags_are_reported():
    flags = shlex.split(
        "--use_generate_on_valid --skip_used_data --reset_lr --reset_iteration --reset_optimizer "
        "--fp16_allreduce --apex_opt_lvl=O2 --min_loss_scale=1 --max_loss_scale=9 --lr_drop_eps=1 "
        "--optimize_metric=bleu --optimize_mode=max --model_cls=a:B --scale_parameter --save_best "
        "--num_warmup_steps=4 --num_training_steps=9 --lr_drop_factor=0.5 --valid_interval=3"
    )
    _, notes = translate(T5, *flags)
    assert [flag for flag in flags if flag.split("=")[0] not in notes] == []


def test_stories():
    assert translate(STORIES)[0] == load_shipped_recipe("stories") | {
        "train": {"steps": 425001, "batch": 6, "seed": 0},
        "output": "out/test",
    }
    recipe, notes = translate(
        f"{STORIES} --batch-sizes 4 1 --seq-lens 64 256 --switch-time .25 --warmup -1 train "
        "--dataset wi --model_type b1 --load old --rank 0 --workers 2 --fp16 --out runs"
    )
    assert recipe["first_stage"] == {"share": 0.25, "batch": 12, "length": 64}
    assert (recipe["train"]["batch"], recipe["data"]["length"]) == (3, 256)
    assert recipe["schedule"] == {"name": "constant", "warmup": 0}
    assert (recipe["data"]["train"], recipe["data"]["story"]) == ("data/wikiPlots/train", "b1")
    assert recipe["model"] == {"from": "old/model_latest.pt", "config": "openai-community/gpt2"}
    assert recipe["output"] == "runs/train"
    assert all(flag in notes for flag in ("--rank", "--workers", "--fp16"))
    assert "from" not in translate(f"{STORIES} x --load none")[0]["model"]


@pytest.mark.parametrize(
    "text", ["null", "1e3", "a: b # c", "x\noutput: y", "*a, [b]", "\"'\\", "গল্প\x85"]
)
def test_user_strings_are_quoted_in_the_recipe(text):
    write_config(val_set={text: text}, model_dir=text, **{text: 1})
    recipe, _ = translate("", text, "train.py", "--config=6B.json")
    assert recipe["data"]["validation"] == {text: f"data/{text}"}
    assert recipe["output"] == f"runs/{text}"


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("python other.py", "names none of train.py"),
        ("run_t5_pretraining.py", "--devices N"),
        ("train.py", "needs --config"),
        ("train.py --config nowhere.json", "nowhere.json"),
        ("train.py --config 6B.json --devices 12", "a divisor of the device count"),
        ("train.py --config 6B.json --output 6B.json", "already exists"),
        (f"{T5} --batch_sise 2", "did you mean --batch_size?"),
        (f"{T5} --reset", "could be any of --reset_lr"),
        (f"{T5} --iters 1e6", "--iters is '1e6'; it must be an integer"),
        (f"{T5} --iters 0", "train.steps is '0'"),
        (f"{T5} --lr", "--lr has no value"),
        (f"{T5} --warmup_init true", "'true' belongs to no flag"),
        (f"{T5} --optimizer SGD", "one of AdamW, Adafactor"),
        (f"{T5} --optimizer Adafactor --relative_step --lr 1", "remove --lr"),
        (f"{T5} --clip_grad_norm 1 --clip_grad_value 1", "keep one"),
        (f"{T5} --use_lr_drop", "needs --valid_data_path"),
        (f"{STORIES} --lr 1", "the experiment's name"),
        (f"{STORIES} x --seq-lens 512", "pass two values"),
        (f"{STORIES} x --batch-sizes 2 0", "0 cannot be a batch size"),
    ],
)
def test_an_invalid_command_prints_an_error_and_no_recipe(command, message):
    completed = run_program("translate", *shlex.split(command), status=2, input="")
    assert message in completed.stderr
    assert not completed.stdout


def test_a_terminal_prompts_for_the_device_count():
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"5\n")
    completed = run_program("translate", "run_t5_pretraining.py", stdin=terminal)
    os.close(keyboard)
    os.close(terminal)
    assert "How many devices" in completed.stderr
    assert yaml.safe_load(completed.stdout)["train"]["batch"] == 5


def test_a_translated_command_trains(tmp_path):
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    (tmp_path / "t5.json").write_text(json.dumps({"model_type": "t5", "vocab_size": 400, **sizes}))
    (tmp_path / "data [1]").mkdir()
    write_jsonl(tmp_path / "data [1]/0.jsonl", make_sentences(100))
    command = (
        "--output t5.yaml --devices 2 run_t5_pretraining.py --model_cfg t5.json --vocab bytes "
        "--data_path 'data [1]' --model_path '~' --iters 3 --log_interval 1 --input_seq_len 32 "
        "--optimizer Adafactor --lr 1e-3 --lr_scheduler linear --num_warmup_steps 1"
    )
    assert not run_program("translate", *shlex.split(command)).stdout
    run_program("train", "t5.yaml", env={"HOME": str(tmp_path / "home")})
    assert [line["lr"] for line in read_jsonl(tmp_path / "~/metrics.jsonl")] == [0, 1e-3, 5e-4]


@pytest.mark.parametrize(
    ("name", "overrides", "parameter_count_text"),
    [
        # Upstream's count, with the shards' biases merged.
        ("gptj-6b", [], "6,050,886,880 parameters"),
        ("sahajbert", [], "76,"),
        ("t5-base", ["model={config: '', set: {model_type: t5}}"], "parameters"),
        ("stories", ["model={from: '', set: {model_type: gpt2}}"], "124,439,808 parameters"),
    ],
)
def test_a_full_size_recipe_loads_and_is_planned(name, overrides, parameter_count_text):
    recipe = ROOT / "recipes" / f"{name}.yaml"
    message = run_program("bench", recipe, "train.memory=0.01", *overrides, status=2).stderr
    assert "training needs" in message
    assert parameter_count_text in message


def test_sahajbert():
    recipe, notes = translate(
        "run_trainer_tpu.py --experiment_prefix bn --initial_peers /ip4/a/tcp/1/p2p/X /ip4/b/tcp/2 "
        "--host_maddrs /ip4/0.0.0.0/udp/1/quic /ip6/::/tcp/31337 --announce /dns4/a.example/tcp/80 "
        "--averaging_timeout 9 --batch_size_lead 400 --bandwidth 250 --fp16 --run_name x"
    )
    expected = load_shipped_recipe("sahajbert")
    assert recipe["data"] == expected["data"] and recipe["schedule"] == expected["schedule"]
    assert expected["train"].items() <= recipe["train"].items()
    assert expected["optimizer"].items() <= (recipe["optimizer"] | {"debias": True}).items()
    assert recipe["swarm"] == {
        **{"codec": "size_adaptive", "bandwidth": 250},
        **{"listen": "[::]:31337", "announce": "a.example:80"},
    }
    for name in [
        "experiment_prefix",
        "initial_peers",
        "averaging_timeout",
        "lead",
        "fp16",
        "run_n",
    ]:
        assert name in notes
    client = translate("run_trainer_tpu.py --client_mode --host_maddrs /ip4/0.0.0.0/tcp/1")[0]
    assert "listen" not in client["swarm"]
