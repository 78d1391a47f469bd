"""DALL-E against dalle-pytorch, and against a reference implementation where the two differ."""

import json
import random

import pytest
import torch
from families import DALLE_CONFIG, configure_dalle
from gradients import compute_tandem_gradients
from program import run_program
from runs import DEVICE, EOS_TOKEN_ID, compute_relative_error, load_weights, read_jsonl
from safetensors.torch import save_file
from swarms import Swarm, assert_peers_converge, needs_swarm
from torch.nn.functional import cross_entropy

from bench.baselines.dalle_model import build_model, get_shared_layer_ids


def build_oracle(config):
    torch.manual_seed(0)
    model = build_model(config).double()
    for name, weight in model.named_parameters():
        weight.data += torch.randn_like(weight) * (0.3 if "scale" in name else 0.03)
    return model


def map_to_tandem_names(model, config, get_tensor):
    """Returns `get_tensor(weight)` for each weight of `model`, keyed by Tandem's names."""

    def move_gate_first(weight):
        return torch.cat(get_tensor(weight).chunk(2)[::-1])

    norm, head = model.to_logits
    named = {"final_norm.weight": get_tensor(norm.weight), "final_norm.bias": get_tensor(norm.bias)}
    for names, fused in [
        (("tokens", "codes"), head.weight),
        (("head_bias", "code_bias"), head.bias),
    ]:
        named |= zip(names, get_tensor(fused).tensor_split([config["vocab_size"]]), strict=True)
    blocks = model.transformer.layers.blocks
    for layer, (block, body) in enumerate(zip(blocks, get_shared_layer_ids(config), strict=True)):
        for kind, scaled in [("attention", block.f.net), ("mlp", block.g.net)]:
            named[f"layers.{layer}.{kind}.scale"] = get_tensor(scaled.scale).flatten()
            for part, weight in scaled.fn.norm.named_parameters():
                named[f"layers.{layer}.{kind}.norm.{part}"] = get_tensor(weight)
        attention, mlp = block.f.net.fn.fn.fn.fn.fn, block.g.net.fn.fn.fn.fn.net
        named[f"bodies.{body}.attention.qkv.weight"] = get_tensor(attention.to_qkv.weight)
        for part in ("weight", "bias"):
            named[f"bodies.{body}.attention.out.{part}"] = get_tensor(
                getattr(attention.to_out[0], part)
            )
            named[f"bodies.{body}.mlp.in.{part}"] = move_gate_first(getattr(mlp[0], part))
            named[f"bodies.{body}.mlp.out.{part}"] = get_tensor(getattr(mlp[3], part))
    return named


def save_model(model, config, directory):
    weights = map_to_tandem_names(model, config, lambda weight: weight.detach().float())
    save_file(
        {name: value.clone() for name, value in weights.items()}, directory / "model.safetensors"
    )
    (directory / "config.json").write_text(json.dumps(config))


def make_sequence(text, codes):
    """`text` includes the BOS token."""
    ignored = [-1] * len(codes)
    return {
        "inputs": text + codes[:-1],
        "targets": [-1] * (len(text) - 1) + codes,
        "labels": text[1:] + ignored,
        "types": [0] * len(text) + [1] * (len(codes) - 1),
    }


def assert_gradients_match(model, config, loss, sequences, directory):
    loss.backward()
    expected = map_to_tandem_names(model, config, lambda weight: weight.grad)
    for precision, extra_arguments, tolerance in [
        ("fp32", [], 1e-3),
        ("fp32", ["reverse"], 1e-3),
        ("bf16", ["reverse"], 5e-2),
    ]:
        means, actual = compute_tandem_gradients(
            directory,
            [[sequence] for sequence in sequences],
            precision,
            directory,
            *extra_arguments,
        )
        worst = max((compute_relative_error(actual[name], expected[name]), name) for name in actual)
        loss_error = abs((means["text_loss"] + 7 * means["image_loss"]) / 8 - loss.item())
        print(f"{precision} {extra_arguments}: loss error {loss_error:.1e}, worst gradient {worst}")
        assert (
            actual.keys() == expected.keys()
            and worst[0] < tolerance
            and loss_error < tolerance / 10
        )


@pytest.mark.parametrize("changes", [{}, {"share_layers": False, "image_side": 3}])
def test_loss_and_gradients_agree_with_dalle_pytorch(changes, tmp_path):
    config = DALLE_CONFIG | changes
    model = build_oracle(config)
    save_model(model, config, tmp_path)
    texts, codes = torch.randint(1, 290, (2, 9)), torch.randint(77, (2, config["image_side"] ** 2))
    sequences = [
        make_sequence([0, *a], b) for a, b in zip(texts.tolist(), codes.tolist(), strict=True)
    ]
    assert_gradients_match(
        model, config, model(texts, codes, return_loss=True), sequences, tmp_path
    )


def compute_reference_logits(model, config, text, codes):
    """For one unpadded sequence, with a centered window and dalle-pytorch's weights and angles."""
    side, count, heads = config["image_side"], len(text), config["num_attention_heads"]
    norm, head = model.to_logits
    x = head.weight[torch.tensor(text + [config["vocab_size"] + code for code in codes])]
    positions = torch.arange(len(x))
    image_positions = positions - count
    angles = model.transformer.pos_emb[0][
        torch.where(image_positions < 0, positions, image_positions + config["text_length"] + 1)
    ]
    row_offsets, column_offsets = (
        (image_positions // side)[:, None] - image_positions // side,
        (image_positions % side)[:, None] - image_positions % side,
    )
    local_masks = {
        "row": row_offsets == 0,
        "column": column_offsets == 0,
        "full": row_offsets >= 0,
        "window": (row_offsets <= 2) & (column_offsets.abs() <= 2),
    }
    kinds = config["attention_cycle"].split() * config["num_hidden_layers"]

    def shift_tokens(x):
        quarters = list(x.chunk(4, dim=1))
        above = torch.where(
            image_positions < 0,
            positions - 1,
            torch.where(image_positions >= side, positions - side, -1),
        )
        before = torch.where(
            (image_positions < 0) | (image_positions % side > 0), positions - 1, -1
        )
        for index, source in enumerate([above, before]):
            quarters[index] = quarters[index][source] * (source >= 0)[:, None]
        return torch.cat(quarters, dim=1)

    def apply_rope(x):
        x, count = x.unflatten(1, (heads, -1)).transpose(0, 1), angles.shape[1]
        pairs = torch.view_as_complex(x[..., :count].unflatten(2, (-1, 2)).contiguous())
        rotated = torch.view_as_real(pairs * torch.exp(1j * angles[:, ::2])).flatten(2)
        return torch.cat([rotated, x[..., count:]], dim=2)

    first = second = x
    blocks = model.transformer.layers.blocks
    for layer, block in enumerate(blocks):
        f, g = block.f.net, block.g.net
        kind = "window" if layer + 1 == len(blocks) else kinds[layer]
        mask = (positions[:, None] >= positions) & ((image_positions < 0) | local_masks[kind])
        attention = f.fn.fn.fn.fn.fn
        q, k, v = map(apply_rope, attention.to_qkv(shift_tokens(f.fn.norm(second))).chunk(3, dim=1))
        attended = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask)
        first = first + attention.to_out(attended.transpose(0, 1).flatten(1)) * f.scale[0]
        second = second + g.fn.fn.fn.fn(shift_tokens(g.fn.norm(first))) * g.scale[0]
    return head(norm((first + second) / 2)).tensor_split([config["vocab_size"]], dim=1)


def test_short_captions_and_the_centered_window_match_the_reference(tmp_path):
    model, config = build_oracle(DALLE_CONFIG), DALLE_CONFIG | {"last_attention": "window"}
    save_model(model, config, tmp_path)
    rng, sequences, text_losses, image_losses = random.Random(0), [], [], []
    for length in (2, 10, 5):
        text, codes = rng.choices(range(301), k=length), rng.choices(range(77), k=19 * 19)
        sequences.append(make_sequence(text, codes))
        text_logits, image_logits = compute_reference_logits(model, config, text, codes[:-1])
        text_losses.append(
            cross_entropy(text_logits[: length - 1], torch.tensor(text[1:]), reduction="none")
        )
        image_losses.append(cross_entropy(image_logits[length - 1 :], torch.tensor(codes)))
    loss = (torch.cat(text_losses).mean() + 7 * sum(image_losses) / 3) / 8
    assert_gradients_match(model, config, loss, sequences, tmp_path)

    # With the KV cache, in a batch of captions of unequal length, each code is the argmax.
    prompts = ["a", "far too long a caption", "abc"]
    command = ["generate", tmp_path, "--tokenizer=bytes", "--greedy", "--json", "--precision=fp32"]
    completed = run_program(
        *command, f"--device={DEVICE}", *(f"--prompt={prompt}" for prompt in prompts)
    )
    for prompt, line in zip(prompts, completed.stdout.splitlines(), strict=True):
        text, codes = [EOS_TOKEN_ID, *prompt.encode()[:8], EOS_TOKEN_ID], json.loads(line)["ids"]
        image_logits = compute_reference_logits(model, config, text, codes[:-1])[1][len(text) - 1 :]
        assert (image_logits.amax(1) - image_logits[range(len(codes)), codes]).max() < 1e-3


def test_losses_are_independent_of_layout_and_reversible_layers(training_run):
    settings = [*configure_dalle(training_run), "model.dropout=0.1", "train.device=cpu"]
    training_run.train(*settings)
    ranks = training_run.directory / "ranks"
    training_run.train(
        *settings, "parallel={processes: 4, tensor: 2}", "train.recompute=true", f"output={ranks}"
    )
    for actual, expected in zip(
        training_run.read_metrics(ranks), training_run.read_metrics(), strict=True
    ):
        assert actual["loss"] == pytest.approx(expected["loss"], abs=1e-4)
        assert actual["grad_norm"] == pytest.approx(expected["grad_norm"], rel=1e-3)
        assert actual["loss"] == pytest.approx((actual["text_loss"] + 7 * actual["image_loss"]) / 8)


def test_norm_weights_and_layer_scales_are_not_decayed(training_run):
    settings, tensors = [*configure_dalle(training_run), "train.steps=1", "schedule.warmup=0"], []
    for decay in (0, 10):
        training_run.train(
            *settings,
            f"optimizer.weight_decay={decay}",
            f"output={training_run.directory / str(decay)}",
        )
        tensors.append(load_weights(training_run.directory / f"{decay}/model"))
    for name, value in tensors[0].items():
        assert value.equal(tensors[1][name]) == (value.ndim == 1), name


def test_activation_memory_does_not_grow_with_depth(training_run):
    def measure_peak_mib(layers, recompute):
        shape = "model_type: dalle, vocab_size: 257, hidden_size: 128, num_attention_heads: 2"
        settings = [f"model.set={{{shape}, num_hidden_layers: {layers}}}", "train.batch=1"]
        completed = run_program(
            "bench", *settings, f"train.recompute={recompute}", "--steps=1", "--json"
        )
        return json.loads(completed.stdout)["peak_bytes"] / 2**20

    shallow = measure_peak_mib(6, "true")
    assert measure_peak_mib(30, "true") - shallow < 0.1 * (measure_peak_mib(30, "false") - shallow)


@pytest.mark.serial
@needs_swarm
def test_two_swarm_peers_train_dalle_with_8_bit_lamb(training_run):
    settings = configure_dalle(training_run, hidden_size=128, num_hidden_layers=3)
    settings += ["optimizer={name: lamb, bits: 8, lr: 0.02}", "train.steps=250", "swarm.wait_for=2"]
    with Swarm(training_run, *settings, "swarm.codec=size_adaptive") as swarm:
        peers = [swarm.host(), swarm.join("ada")]
        assert_peers_converge(peers)
    assert len(peers[1].contribution_stats["names"]) == 2
    first, *_, last = read_jsonl(peers[1].output / "validation.jsonl")
    assert last["sets"]["holdout"]["loss"] < 0.1 * first["sets"]["holdout"]["loss"]
    assert (
        b"first_moment_scales"
        in next(peers[1].output.glob("checkpoints/*/optimizer*")).read_bytes()
    )
    generated = run_program(
        "generate", peers[1].output, "--prompt=abcdd", "--greedy", "--json"
    ).stdout
    assert json.loads(generated)["ids"] == list(range(18, 34))
