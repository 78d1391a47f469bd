"""Times optimizer steps of PyTorch and transformers, and prints one line of JSON.

A step is forward, backward, clipping and fused AdamW with float32 master weights, on full sequences
of random tokens. With several ranks, each has one core and uses DistributedDataParallel on Gloo.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from contextlib import nullcontext
from typing import Any

import torch
import transformers

CLASSES = {
    "t5": transformers.AutoModelForSeq2SeqLM,
    "albert": transformers.AutoModelForPreTraining,
}


def make_random_batch(
    config: transformers.PreTrainedConfig, batch: int, length: int, targets: int
) -> dict[str, torch.Tensor]:
    ids = torch.randint(5, config.vocab_size, (batch, length))
    if config.model_type == "t5":
        return {"input_ids": ids, "labels": torch.randint(5, config.vocab_size, (batch, targets))}
    if config.model_type == "albert":
        labels = ids.masked_fill(torch.rand(batch, length) > 0.15, -100)
        order = torch.randint(2, (batch,))
        return {"input_ids": ids, "labels": labels, "sentence_order_label": order}
    return {"input_ids": ids, "labels": ids}


class Trainer:
    def __init__(self, args: argparse.Namespace) -> None:
        torch.manual_seed(0)
        self.args = args
        self.config = transformers.AutoConfig.from_pretrained(args.config)
        model_class = CLASSES.get(self.config.model_type, transformers.AutoModelForCausalLM)
        self.model = model_class.from_config(self.config).to(args.device).train()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4, fused=True)
        self.forward: Any = torch.compile(self.model) if args.mode == "compile" else self.model
        if args.ranks > 1:
            self.forward = torch.nn.parallel.DistributedDataParallel(
                self.forward, gradient_as_bucket_view=True, broadcast_buffers=False
            )

    def step(
        self, micro_batch_size: int, micro_batch_count: int, step_optimizer: bool = True
    ) -> float:
        """Returns the seconds for `micro_batch_count` micro-batches and the optimizer step."""
        args = self.args
        batches = [
            make_random_batch(self.config, micro_batch_size, args.length, args.targets)
            for _ in range(micro_batch_count)
        ]
        start = time.perf_counter()
        for inputs in batches:
            skip_sync = args.ranks > 1 and inputs is not batches[-1]
            with self.forward.no_sync() if skip_sync else nullcontext():
                inputs = {key: value.to(args.device) for key, value in inputs.items()}
                with torch.autocast(args.device, torch.bfloat16, enabled=args.precision == "bf16"):
                    loss = self.forward(**inputs).loss / micro_batch_count
                loss.backward()
        if step_optimizer:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
            self.optimizer.step()
            self.optimizer.zero_grad()
        loss.item()  # waits for the device
        return time.perf_counter() - start


def time_steps(args: argparse.Namespace) -> dict[str, float]:
    trainer = Trainer(args)
    local_batch_size = args.batch // args.ranks
    micro_batch_size = args.micro_batch or local_batch_size
    for _ in range(args.warmup_steps):
        # Two micro-batches suffice to warm up.
        trainer.step(micro_batch_size, min(2, local_batch_size // micro_batch_size))
    seconds = statistics.median(
        trainer.step(micro_batch_size, local_batch_size // micro_batch_size)
        for _ in range(args.steps)
    )
    result = {"tokens_per_s": args.batch * args.length / seconds}
    if args.device == "cuda":
        result["peak_bytes"] = torch.cuda.max_memory_allocated()
    return result


def find_micro_batch(args: argparse.Namespace) -> dict[str, float]:
    trainer = Trainer(args)
    trainer.step(args.batch, 1, step_optimizer=False)  # allocates memory for every size
    sizes = [
        micro_batch_size
        for micro_batch_size in range(args.batch, 0, -1)
        if args.batch % micro_batch_size == 0
    ]
    speed, micro_batch_size = max(
        (n * args.length / trainer.step(n, 1, step_optimizer=False), n) for n in sizes
    )
    return {"tokens_per_s": speed, "micro_batch": micro_batch_size}


def run_rank(rank: int, args: argparse.Namespace, directory: str) -> None:
    os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[rank]])
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group(
        "gloo", f"file://{directory}/store", rank=rank, world_size=args.ranks
    )
    result = time_steps(args)
    if rank == 0:
        print(json.dumps(result), flush=True)
    torch.distributed.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", help="a config.json")
    parser.add_argument("--mode", choices=["eager", "compile"], required=True)
    parser.add_argument("--precision", choices=["bf16", "fp32"], required=True)
    parser.add_argument("--device", required=True)
    for name in ("--batch", "--length", "--targets", "--steps", "--warmup-steps", "--ranks"):
        parser.add_argument(name, type=int, required=True)
    parser.add_argument("--micro-batch", type=int, help="by default, a rank's part of --batch")
    parser.add_argument(
        "--find-micro-batch", action="store_true", help="print the fastest micro-batch size instead"
    )
    args = parser.parse_args()

    if args.find_micro_batch:
        print(json.dumps(find_micro_batch(args)))
    elif args.ranks == 1:
        print(json.dumps(time_steps(args)))
    else:
        with tempfile.TemporaryDirectory() as directory:
            torch.multiprocessing.spawn(run_rank, (args, directory), args.ranks)  # type: ignore[attr-defined]


if __name__ == "__main__":
    main()
