"""Each directory that a run writes loads as the trained model, or fails to load."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from program import run_program
from runs import EOS_TOKEN_ID, load_weights, read_jsonl, write_jsonl
from safetensors.torch import load_file
from tiny_models import (
    CHAT_MARKERS,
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


@pytest.fixture
def base(training_run):
    return save_llama(training_run.directory / "base", torch.bfloat16)


def load_with_peft(directory):
    return peft.AutoPeftModelForCausalLM.from_pretrained(directory, dtype=torch.float32)


def assert_adapter_is_the_export(output):
    expected = load_model(output / "model")
    assert_same_logits(load_with_peft(output / "adapter"), expected)


def write_chats(training_run):
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}]
    training_run.corpus.write_text((json.dumps({"messages": turns}) + "\n") * 8)
    return "data={objective: chat, chat_template: chatml, holdout: 0}"


def save_hub_snapshot(cache, repository_id, revision, commit):
    """Returns an empty snapshot directory in a Hugging Face cache."""
    repository = cache / f"models--{repository_id.replace('/', '--')}"
    (repository / "refs").mkdir(parents=True, exist_ok=True)
    (repository / "refs" / revision).write_text(commit)
    return repository / "snapshots" / commit


def test_a_lora_checkpoint_is_an_adapter_and_never_the_base(training_run, base):
    fine_tune(training_run, base, "lora.rank=2")
    assert [path.parent.name for path in training_run.output.rglob("config.json")] == ["model"]
    assert not load_weights(training_run.output / "best")
    trained = load_model(training_run.output / "model")
    assert_same_logits(load_with_peft(training_run.output / "best"), trained)
    assert_same_logits(load_model(training_run.output / "best"), trained)
    # A copy of only the checkpoint falls back to the base model that it names.
    shutil.copytree(training_run.output / "best", training_run.directory / "elsewhere/copy")
    loss = evaluate_text_loss(training_run.directory / "elsewhere/copy", training_run.directory)
    assert loss == pytest.approx(compute_text_loss(trained), abs=1e-4)


def test_a_lora_run_stores_its_base_once_in_its_dtype(training_run, base):
    fine_tune(training_run, base, "lora.rank=2", "checkpoint.every=1", "train.steps=2")
    fine_tune(training_run, base, "lora.rank=2", "checkpoint.every=1", "train.steps=3")
    (base_file,) = set(training_run.output.rglob("model.safetensors")) - {
        training_run.output / "model/model.safetensors"
    }
    assert base_file.read_bytes() == (base / "model.safetensors").read_bytes()
    assert (
        json.loads((training_run.output / "checkpoints/step-3/state.json").read_text())["format"]
        == 3
    )


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_the_default_export_keeps_the_loss_reduction(training_run, base, lora_rank):
    fine_tune(training_run, base, f"lora.rank={lora_rank}", "optimizer.lr=2e-5")
    run_program("export", training_run.output, training_run.directory / "exported")
    initial = compute_text_loss(load_model(base))
    expected = initial - evaluate_text_loss(
        training_run.output / "checkpoints/step-6", training_run.directory
    )
    for directory in (training_run.output / "model", training_run.directory / "exported"):
        assert initial - compute_text_loss(load_model(directory)) == pytest.approx(
            expected, rel=0.01
        )


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_early_stopping_exports_the_best_step(training_run, base, lora_rank):
    other = write_jsonl(training_run.directory / "other.jsonl", ["0123456789 QWXZ"] * 4)
    arguments = [f"data.validation={other}", "train.steps=100", "eval={every: 1, patience: 2}"]
    arguments += [f"lora.rank={lora_rank}", "checkpoint.keep_best=false"]
    log = fine_tune(training_run, base, *arguments).stderr
    lines = read_jsonl(training_run.output / "validation.jsonl")[1:]
    best_step = min(lines, key=lambda line: line["sets"]["validation"]["loss"])["step"]
    assert f"exported step {best_step} " in log
    best, last = (
        load_model(training_run.output / f"checkpoints/step-{step}")
        for step in (best_step, best_step + 2)
    )
    assert_same_logits(load_model(training_run.output / "model"), best)
    for choice, expected in [("auto", best), ("last", last)]:
        run_program(
            "export", training_run.output, training_run.directory / choice, "--checkpoint", choice
        )
        assert_same_logits(load_model(training_run.directory / choice), expected)
    fine_tune(training_run, base, *arguments, "checkpoint.export=last")
    assert_same_logits(load_model(training_run.output / "model"), last)
    run_program("export", training_run.output, training_run.directory / "best", "--checkpoint=best")
    assert_same_logits(load_model(training_run.directory / "best"), best)


def test_an_output_that_contains_a_model_is_rejected(training_run, base):
    names = sorted(base.iterdir())
    assert "contains a model" in fine_tune(training_run, base, f"output={base}", status=2).stderr
    assert sorted(base.iterdir()) == names


@pytest.mark.parametrize("extra_steps", [1, 3])
def test_divergence_at_the_end_keeps_the_export_and_the_checkpoints(
    training_run, base, extra_steps
):
    arguments = ["data.holdout=0", "checkpoint={every: 1, keep_last: 1}"]
    fine_tune(training_run, base, *arguments)
    exported = (training_run.output / "model/model.safetensors").read_bytes()
    arguments += ["optimizer.lr=1e30", f"train.steps={6 + extra_steps}", "--allow-changes"]
    assert "not finite" in fine_tune(training_run, base, *arguments, status=1).stderr
    assert (training_run.output / "model/model.safetensors").read_bytes() == exported
    assert training_run.list_checkpoint_steps() == [6]


@pytest.mark.parametrize(
    ("lora_rank", "pattern"), [(0, "checkpoints/*/model.safe*"), (2, "lora-base/*/model.safe*")]
)
def test_a_flipped_byte_fails_every_command(training_run, base, lora_rank, pattern):
    fine_tune(training_run, base, f"lora.rank={lora_rank}")
    (file,) = training_run.output.glob(pattern)
    content = bytearray(file.read_bytes())
    content[-5] ^= 1
    file.write_bytes(content)
    for completed in [
        run_program(
            "export", training_run.output / "best", training_run.directory / "exported", status=2
        ),
        run_program("generate", training_run.output, "--prompt=a", status=2),
        fine_tune(
            training_run, training_run.output, f"output={training_run.directory / 'next'}", status=2
        ),
    ]:
        assert "model.safetensors fails its checksum" in completed.stderr


def test_the_adapters_base_path_is_valid_after_a_restart(training_run, base):
    fine_tune(training_run, base, "lora.rank=2")
    fine_tune(
        training_run, training_run.output / "model", "lora.rank=2", "--restart", "train.steps=3"
    )
    assert_adapter_is_the_export(training_run.output)
    fine_tune(training_run, training_run.output / "model", "lora.rank=2", "train.steps=4")
    assert_adapter_is_the_export(training_run.output)


@pytest.mark.parametrize("setting", ["model.set.rope_theta=50", "lora.train=[norm, q_proj]"])
def test_the_adapter_reproduces_a_model_that_differs_from_its_source(training_run, base, setting):
    fine_tune(training_run, base, "lora.rank=2", setting)
    assert_adapter_is_the_export(training_run.output)


@pytest.mark.parametrize("lora_rank", [2, 3], ids=["continued", "merged"])
def test_a_hub_adapter_as_the_source_exports_a_valid_base(training_run, base, lora_rank):
    adapter = save_hub_snapshot(training_run.directory / "hub", "me/adapter", "main", "a" * 40)
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    peft.get_peft_model(load_model(base), config).save_pretrained(adapter)
    env = {"HF_HUB_CACHE": training_run.directory / "hub", "HF_HUB_OFFLINE": "1"}
    fine_tune(training_run, "me/adapter", f"lora.rank={lora_rank}", env=env)
    assert_adapter_is_the_export(training_run.output)


@pytest.mark.parametrize("is_tied", [False, True])
def test_the_adapter_has_the_chat_template_and_the_new_tokens(training_run, is_tied):
    base = save_llama(training_run.directory / "base", tie_word_embeddings=is_tied)
    fine_tune(training_run, base, "lora.rank=2", write_chats(training_run))
    tokenizer = transformers.AutoTokenizer.from_pretrained(training_run.output / "adapter")
    assert "<|im_start|>" in tokenizer.chat_template
    generation = transformers.GenerationConfig.from_pretrained(training_run.output / "adapter")
    assert tokenizer.convert_tokens_to_ids("<|im_end|>") in generation.eos_token_id
    assert_adapter_is_the_export(training_run.output)


@pytest.mark.parametrize("initialization", ["trained", "zero", "parallel"])
def test_untrained_rows_of_used_tokens_are_trained(training_run, initialization):
    model, base = (
        make_llama(vocab_size=EOS_TOKEN_ID + 4, tie_word_embeddings=True),
        training_run.directory / "base",
    )
    embedding = model.model.embed_tokens.weight.data
    if initialization != "trained":
        embedding[EOS_TOKEN_ID + 1 :] = (
            0 if initialization == "zero" else embedding[-1] + 1e-3 * torch.randn(3, 32)
        )
    model.save_pretrained(base)
    save_byte_tokenizer(base, [*CHAT_MARKERS, "<|reserved|>"], chat_template="{{ messages }}")
    arguments = ["lora.rank=2", write_chats(training_run)]
    fine_tune(training_run, base, *arguments, "train.steps=20")
    fine_tune(training_run, base, *arguments, "train.steps=40")
    names = load_file(training_run.output / "adapter/adapter_model.safetensors")
    assert any("embed_tokens" in name for name in names) == (initialization != "trained")
    trained = load_model(training_run.output / "model")
    assert_same_logits(load_with_peft(training_run.output / "adapter"), trained)
    assert_same_logits(load_model(training_run.output / "adapter"), trained)
    if initialization != "trained":
        tokenizer = transformers.AutoTokenizer.from_pretrained(training_run.output / "model")
        text = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nYes"
        logits = trained(torch.tensor([tokenizer.encode(text)])).logits[0, -1]
        assert logits.softmax(-1)[EOS_TOKEN_ID + 2] > 0.6


def test_a_revision_is_written_and_read_as_pefts_key(training_run):
    cache = training_run.directory / "hub"
    save_llama(save_hub_snapshot(cache, "me/base", "main", "a" * 40), seed=1)
    save_llama(save_hub_snapshot(cache, "me/base", "v2", "b" * 40), seed=2)
    env = {"HF_HUB_CACHE": cache, "HF_HUB_OFFLINE": "1"}
    fine_tune(training_run, "me/base@v2", "lora.rank=2", env=env)
    config = peft.PeftConfig.from_pretrained(training_run.output / "adapter")
    assert (config.base_model_name_or_path, config.revision) == ("me/base", "v2")
    run_program(
        "export", training_run.output / "adapter", training_run.directory / "merged", env=env
    )
    assert_same_logits(
        load_model(training_run.directory / "merged"), load_model(training_run.output / "model")
    )


def test_a_file_name_is_rejected_as_the_export_directory(training_run, base):
    assert (
        "GGUF" in run_program("export", base, training_run.directory / "out.gguf", status=2).stderr
    )
    assert not (training_run.directory / "out.gguf").exists()


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_an_output_directory_loads_as_a_model(training_run, base, lora_rank):
    update_json(base / "config.json", rms_norm_eps=0.1)
    fine_tune(training_run, base, f"lora.rank={lora_rank}")
    second, third = training_run.directory / "second", training_run.directory / "third"
    fine_tune(
        training_run, training_run.output, "optimizer.lr=0", f"output={second}", "train.steps=1"
    )
    assert_same_logits(load_model(second / "model"), load_model(training_run.output / "model"))
    training_run.train(
        f"model.config={training_run.output}", f"tokenizer={training_run.output}", f"output={third}"
    )
    assert load_model(third / "model").config.rms_norm_eps == 0.1
