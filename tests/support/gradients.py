"""Compares the loss and gradients of a model directory with those of a PyTorch oracle.

An example is a dict of lists of ids, named as the fields of `data::PackedSequence`: `inputs` and
`targets`, and `source`, or `types` and `labels`, if the family has them.
"""

import copy
import json
from contextlib import nullcontext

import pytest
import torch
from program import run_program
from runs import DEVICE, compute_relative_error
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode


def make_causal_example(ids):
    return {"inputs": ids[:-1], "targets": ids[1:]}


def pack_examples(examples):
    sequence = {key: [x for example in examples for x in example[key]] for key in examples[0]}
    sequence["segments"] = [len(example["inputs"]) for example in examples]
    if "source" in sequence:
        sequence["source_segments"] = [len(example["source"]) for example in examples]
    return sequence


def compute_tandem_gradients(directory, sequences, precision, scratch_directory, *extra_arguments):
    """Returns Tandem's mean loss terms and gradients. Each of `sequences` is a list of examples."""
    sequences_file, gradients_file = (
        scratch_directory / "sequences.json",
        scratch_directory / "gradients.safetensors",
    )
    sequences_file.write_text(json.dumps([pack_examples(sequence) for sequence in sequences]))
    completed = run_program(
        directory,
        sequences_file,
        DEVICE,
        precision,
        gradients_file,
        *extra_arguments,
        program="probe_gradients",
    )
    return json.loads(completed.stdout), load_file(gradients_file)


class Float32GemmMode(TorchDispatchMode):
    """Runs bf16 GEMMs in float32 and rounds the result. Without AVX-512, PyTorch's take minutes."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        is_gemm = op.overloadpacket.__name__ in ("mm", "addmm", "bmm")
        if is_gemm and args[0].dtype == torch.bfloat16:
            return op(*(x.float() for x in args), **(kwargs or {})).bfloat16()
        return op(*args, **(kwargs or {}))


def compute_torch_gradients(model, compute_losses, autocast=False):
    """Returns PyTorch's mean loss terms, as `compute_losses(model)` defines them, and gradients."""
    model.to(DEVICE).zero_grad()
    lacks_bf16 = autocast and DEVICE == "cpu" and not torch.ops.mkldnn._is_mkldnn_bf16_supported()
    with Float32GemmMode() if lacks_bf16 else nullcontext():
        with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
            means = compute_losses(model)
        sum(value for name, value in means.items() if name != "last_loss").backward()
    gradients = {name: value.grad.cpu().clone() for name, value in model.named_parameters()}
    return {name: value.item() for name, value in means.items()}, gradients


def check_gradients(model, compute_losses, directory, sequences, scratch_directory):
    # On GPT-2, transformers' own float32 gradients are up to 2e-3 from its float64 ones.
    expected_means, expected = compute_torch_gradients(
        copy.deepcopy(model).double(), compute_losses
    )
    actual_means, actual = compute_tandem_gradients(directory, sequences, "fp32", scratch_directory)
    assert actual.keys() == expected.keys()

    def flatten(gradients):
        return torch.cat([gradients[name].flatten() for name in expected])

    # Without RoPE, the gradient of the key bias is only rounding error.
    min_norm = 1e-4 * flatten(expected).norm()

    worst = max(
        (((actual[name] - value).norm() / max(value.norm(), min_norm)).item(), name)
        for name, value in expected.items()
    )
    loss_error = max(abs(actual_means[name] - expected_means[name]) for name in expected_means)
    print(f"fp32: loss error {loss_error:.1e}, worst gradient {worst}")
    assert actual_means == pytest.approx(expected_means, abs=1e-4)
    assert worst[0] < 1e-3

    actual = compute_tandem_gradients(directory, sequences, "bf16", scratch_directory, "recompute")[
        1
    ]
    actual_error = compute_relative_error(flatten(actual), flatten(expected))
    autocast_gradients = compute_torch_gradients(model, compute_losses, autocast=True)[1]
    autocast_error = compute_relative_error(flatten(autocast_gradients), flatten(expected))
    print(f"bf16: gradient error {actual_error:.2e}, autocast's {autocast_error:.2e}")
    assert actual_error <= 1.5 * autocast_error
