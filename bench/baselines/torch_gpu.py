"""Times one workload in compiled PyTorch, and prints tokens per second. Arguments: NAME LOCK

It is transformers with each block and the loss head compiled. Several of these processes compile
concurrently under a shared lock on the file LOCK, and take an exclusive one for their timed steps.
"""

import fcntl
import os
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import torch
import transformers

from bench.gpu.workloads import WORKLOADS

WARMUP_STEPS, TIMED_STEPS = 2, 5


def main(name: str, lock_path: str) -> None:
    workload = WORKLOADS[name]
    config = transformers.AutoConfig.for_model(**workload.config, use_cache=False)
    model_class = {
        "t5": transformers.AutoModelForSeq2SeqLM,
        "albert": transformers.AutoModelForPreTraining,
    }.get(config.model_type, transformers.AutoModelForCausalLM)
    with torch.device("cuda"):
        dtype = torch.bfloat16 if workload.lora_rank else torch.float32
        model = model_class.from_config(config, dtype=dtype).train()
    if workload.lora_rank:
        import peft

        peft.get_peft_model(
            model, peft.LoraConfig(r=workload.lora_rank, target_modules="all-linear")
        )

    @torch.compile
    def compute_head_loss(hidden: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        logits = model.lm_head(hidden).float()
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())

    for module in model.modules():
        if type(module).__name__.endswith(("Block", "DecoderLayer", "AlbertLayer", "MLMHead")):
            module.compile()
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr=1e-4, fused=True)
    ids = torch.randint(5, 29000, (workload.batch_size, workload.sequence_length), device="cuda")

    def compute_loss() -> Any:
        if config.model_type == "t5":
            return model(ids, labels=ids[:, :114].contiguous()).loss
        if config.model_type == "albert":
            labels = ids.masked_fill(torch.rand(ids.shape, device="cuda") > 0.15, -100)
            return model(ids, labels=labels, sentence_order_label=ids[:, 0] % 2).loss
        return compute_head_loss(model.base_model(ids).last_hidden_state, ids.roll(-1, 1))

    def time_step() -> float:
        start = time.perf_counter()
        for _ in range(workload.accumulation_steps):
            with torch.autocast("cuda", torch.bfloat16):
                loss = compute_loss()
            loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        return time.perf_counter() - start

    with Path(lock_path).open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        time_step()
        torch.cuda.empty_cache()
        fcntl.flock(lock, fcntl.LOCK_EX)
        seconds = [time_step() for _ in range(WARMUP_STEPS + TIMED_STEPS)][WARMUP_STEPS:]
        print(workload.accumulation_steps * ids.numel() / statistics.median(seconds), flush=True)
        os._exit(0)  # frees the GPU before the lock


if __name__ == "__main__":
    main(*sys.argv[1:])
