"""The report's PyTorch baselines. Arguments: FUNCTION JSON_ARGUMENTS"""

import json
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers

Model = transformers.AutoModelForCausalLM


def run_step(model: Any, optimizers: list[torch.optim.Optimizer], ids: torch.Tensor) -> None:
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(input_ids=ids, labels=ids).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()


def load_and_step(source: str) -> tuple[Any, torch.optim.Optimizer]:
    model = Model.from_pretrained(source)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    run_step(model, [optimizer], torch.randint(model.config.vocab_size, (1, 256)))
    return model, optimizer


def time_first_step(source: str, launch_time: float) -> float:
    load_and_step(source)
    return time.time() - launch_time


def time_save(source: str, directory: str, repeat_count: int) -> float:
    """Returns the median seconds of torch.save, without fsync."""
    model, optimizer = load_and_step(source)
    times = []
    for index in range(repeat_count):
        start = time.perf_counter()
        torch.save([model.state_dict(), optimizer.state_dict()], f"{directory}/{index}.pt")
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def measure_generation(source: str, prompt: str, batch: int, tokens: int) -> float:
    """Returns tokens/s in the faster of bf16 and fp32."""
    inputs = transformers.AutoTokenizer.from_pretrained(source)(
        [prompt] * batch, return_tensors="pt"
    )

    times = []
    for dtype in (torch.bfloat16, torch.float32):
        model: Any = Model.from_pretrained(source, dtype=dtype)
        for _ in range(2):
            start = time.perf_counter()
            model.generate(**inputs, do_sample=False, min_new_tokens=tokens, max_new_tokens=tokens)
            times.append(time.perf_counter() - start)
    return batch * tokens / min(times)


def measure_fine_tuning(source: str, chats: str, rank: int, batching: str) -> float:
    """Returns the Trainer's tokens/s after its first step. Only `grouped` batching pads."""
    import peft

    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    records = []
    for line in Path(chats).read_text().splitlines():
        messages = json.loads(line)["messages"]
        ids: Any = tokenizer.apply_chat_template(messages, return_dict=False)
        prompt_ids = tokenizer.apply_chat_template(
            messages[:1], add_generation_prompt=True, return_dict=False
        )
        records.append(
            {"input_ids": ids, "labels": [-100] * len(prompt_ids) + ids[len(prompt_ids) :]}
        )

    model: Any = Model.from_pretrained(source, dtype=torch.float32, use_cache=False)
    if rank:
        model = peft.get_peft_model(model, peft.LoraConfig(r=rank, target_modules="all-linear"))
    collators: dict[str, Any] = {"flattened": transformers.DataCollatorWithFlattening()}
    collate = collators.get(batching, transformers.DataCollatorForSeq2Seq(tokenizer))
    sizes: list[int] = []
    step_end_times: list[float] = []

    def count_and_collate(batch: list[Any]) -> Any:
        sizes.append(sum(len(record["input_ids"]) for record in batch))
        return collate(batch)

    class StepTimer(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            step_end_times.append(time.perf_counter())

    micro_batch_size = 1 if batching == "unbatched" else 4
    # About as many tokens per step as Tandem's two sequences.
    accumulation_steps = 8 // micro_batch_size
    with tempfile.TemporaryDirectory() as output:
        options = transformers.TrainingArguments(
            output,
            num_train_epochs=1,
            per_device_train_batch_size=micro_batch_size,
            gradient_accumulation_steps=accumulation_steps,
            train_sampling_strategy="group_by_length" if batching == "grouped" else "random",
            use_cpu=True,
            bf16=True,
            optim="adamw_torch_fused",
            save_strategy="no",
        )
        transformers.Trainer(
            model, options, count_and_collate, records, callbacks=[StepTimer()]
        ).train()
    return sum(sizes[accumulation_steps:]) / (step_end_times[-1] - step_end_times[0])


def make_optimizers(model: Any, options: dict[str, Any]) -> list[torch.optim.Optimizer]:
    """Returns the optimizers for a recipe's `optimizer` section."""
    muon = options["name"] == "muon"
    embeddings = {model.get_input_embeddings().weight, model.get_output_embeddings().weight}
    hidden = [p for p in model.parameters() if muon and p.dim() == 2 and p not in embeddings]
    rest = [p for p in model.parameters() if all(p is not other for other in hidden)]
    decay = options["weight_decay"]
    groups = [
        {"params": [p for p in rest if p.dim() == 2], "weight_decay": decay},
        {"params": [p for p in rest if p.dim() < 2], "weight_decay": 0},
    ]
    lr, betas = (
        options.get("adamw_lr", options["lr"]),
        (options.get("beta1", 0.9), options["beta2"]),
    )
    result: list[torch.optim.Optimizer] = [torch.optim.AdamW(groups, lr, betas, fused=True)]
    if muon:
        settings = {"momentum": options["momentum"], "adjust_lr_fn": "match_rms_adamw"}
        result.append(torch.optim.Muon(hidden, options["lr"], decay, **settings))
    return result


def time_pretraining(
    recipe: dict[str, Any], seed: int, corpus: str, tokenizer: str, output: str
) -> float:
    """Returns the seconds of all steps. The first two, which compile, count as average steps."""
    torch.manual_seed(seed)
    loaded_tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer)
    batch, length = recipe["train"]["batch"], recipe["data"]["length"]
    steps = -(-recipe["train"]["tokens"] // (batch * length))
    texts = [json.loads(line)["text"] for line in Path(corpus).read_text().splitlines()]
    stream = [
        token
        for ids in loaded_tokenizer(texts)["input_ids"]
        for token in [*ids, loaded_tokenizer.eos_token_id]
    ]
    sequences = torch.tensor(stream).unfold(0, length, length)
    sequences = sequences[torch.randperm(len(sequences))]

    settings = recipe["model"] | {"vocab_size": len(loaded_tokenizer), "use_cache": False}
    settings |= dict.fromkeys(["bos_token_id", "eos_token_id"], loaded_tokenizer.eos_token_id)
    model = Model.from_config(transformers.AutoConfig.for_model(**settings)).train()
    for name, weight in model.named_parameters():
        if settings.get("init") == "zero_outputs" and ("o_proj" in name or "down_proj" in name):
            torch.nn.init.zeros_(weight)
    optimizers = make_optimizers(model, recipe["optimizer"])
    warmup, decay = recipe["schedule"]["warmup"], recipe["schedule"]["decay_share"] * steps
    schedules = [
        torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: min((step + 1) / max(warmup, 1), 1, (steps - step) / decay)
        )
        for optimizer in optimizers
    ]
    compiled = torch.compile(model)
    times = []
    for step in range(steps):
        start = time.perf_counter()
        run_step(compiled, optimizers, sequences[step * batch : (step + 1) * batch])
        for schedule in schedules:
            schedule.step()
        times.append(time.perf_counter() - start)
    model.save_pretrained(output)
    return len(times) * statistics.mean(times[2:])


if __name__ == "__main__":
    print("\nresult", json.dumps(globals()[sys.argv[1]](**json.loads(sys.argv[2]))))
