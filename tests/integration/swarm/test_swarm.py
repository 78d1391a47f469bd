"""A swarm's training results, compared with those of a single process."""

import json
import re

import pytest
import torch
from families import UNEVEN_CONFIGS
from program import run_program
from runs import (
    LAYOUT_INDEPENDENT_DROPOUT,
    compute_relative_error,
    load_exported_model,
    make_sentences,
    read_jsonl,
    save_random_gpt2,
    write_jsonl,
)
from safetensors.torch import load_file
from swarms import Swarm, assert_peers_converge, find_free_address, needs_swarm

pytestmark = [pytest.mark.serial, needs_swarm]

COMMON = ["train.precision=fp32", "data.holdout=0.1", "optimizer.lr=3e-3", "train.threads=1"]


def run_three_peers(training_run, *settings, name="swarm", third_peer_settings=()):
    """Runs the host, a listening peer and an outbound-only peer to completion."""
    with Swarm(training_run, *COMMON, "swarm.wait_for=3", *settings, name=name) as swarm:
        peers = [swarm.host(), swarm.join("ada", f"swarm.listen={find_free_address()}")]
        peers.append(swarm.join("bo", *third_peer_settings))
        assert_peers_converge(peers)
    return peers


def read_validation_loss(output):
    return read_jsonl(output / "validation.jsonl")[-1]["sets"]["holdout"]["loss"]


def assert_matches_single_process(training_run, peers, tolerance=1e-4):
    actual, expected = training_run.read_metrics(peers[0].output), training_run.read_metrics()
    for a, b in zip(actual, expected, strict=True):
        assert (a["step"], a["tokens"], a["lr"]) == (b["step"], b["tokens"], b["lr"])
        assert a["loss"] == pytest.approx(b["loss"], abs=tolerance)
        assert a["grad_norm"] == pytest.approx(b["grad_norm"], rel=10 * tolerance)
    files = [
        load_file(f / "model/model.safetensors") for f in (peers[0].output, training_run.output)
    ]
    flat = [torch.cat([tensor.flatten() for tensor in file.values()]) for file in files]
    assert compute_relative_error(*flat) < 10 * tolerance
    worst = max(abs(a["loss"] - b["loss"]) for a, b in zip(actual, expected, strict=True))
    print(f"losses within {worst:.1e}; samples: {peers[0].contribution_stats['names']}")
    assert len(peers[0].contribution_stats["names"]) == 3


def test_three_peers_without_compression_match_one_process(training_run):
    """With dropout and a short last step. The third peer has two ranks."""
    settings = ["train={epochs: 2, batch: 13}", "swarm.codec=none", LAYOUT_INDEPENDENT_DROPOUT]
    training_run.train(*COMMON, *settings)
    peers = run_three_peers(training_run, *settings, third_peer_settings=["parallel.processes=2"])
    assert_matches_single_process(training_run, peers)
    load_exported_model(peers[2].output / "model")


@pytest.mark.parametrize(
    ("family", "extra_arguments", "tolerance"),
    [
        ("gptj", ["optimizer.name=muon"], 1e-4),
        ("gpt2", ["train.precision=fp16"], 5e-3),
        ("t5", ["optimizer.name=adafactor"], 1e-4),
        # Each peer weights the sentence-order loss by the targets of its local samples.
        ("lean_albert", ["optimizer={name: lamb, bits: 8}"], 2e-2),
    ],
)
def test_each_family_and_optimizer(training_run, family, extra_arguments, tolerance):
    training_run.config.write_text('{"vocab_size": 259}')
    write_jsonl(training_run.corpus, [" ".join(make_sentences(3, seed)) for seed in range(90)])
    settings = [
        f"model.set={UNEVEN_CONFIGS[family]}",
        "tokenizer=bytes",
        *extra_arguments,
        "swarm.codec=none",
    ]
    settings += ["train={steps: 10, batch: 9}", "data.length=48", LAYOUT_INDEPENDENT_DROPOUT]
    training_run.train(*COMMON, *settings)
    assert_matches_single_process(training_run, run_three_peers(training_run, *settings), tolerance)


def test_overlap_preserves_the_samples_of_each_step(training_run):
    """The learning rate is so low that a stale gradient nearly equals the current one."""
    settings = ["train={steps: 40, batch: 12}", "optimizer.lr=1e-6", "swarm.codec=none"]
    settings.append(LAYOUT_INDEPENDENT_DROPOUT)
    training_run.train(*COMMON, *settings)
    assert_matches_single_process(
        training_run, run_three_peers(training_run, *settings, "swarm.overlap=true"), 2e-3
    )


@pytest.mark.soak
def test_codecs_reach_the_single_process_loss(training_run):
    write_jsonl(training_run.corpus, make_sentences(3000))
    settings = [
        "train={steps: 150, batch: 12}",
        "model.set={n_embd: 64, n_inner: 1100, n_layer: 1}",
    ]
    training_run.train(*COMMON, *settings)
    expected = read_validation_loss(training_run.output)
    for name, extra_arguments, max_traffic_fraction, loss_tolerance in [
        ("float16", [], 1, 0.01),
        ("uniform8", [], 0.6, 0.03),
        ("blockwise8", [], 0.6, 0.03),
        ("size_adaptive", [], 0.7, 0.03),
        ("powersgd", ["swarm.rank=8", "train.precision=bf16"], 0.25, 0.15),
    ]:
        peers = run_three_peers(
            training_run, *settings, f"swarm.codec={name}", *extra_arguments, name=name
        )
        sent_bytes = sum(peer.sent_bytes for peer in peers)
        loss = read_validation_loss(peers[2].output)
        print(f"{name} {extra_arguments}: loss {loss:.4f} vs. {expected:.4f}, {sent_bytes:,} bytes")
        if name == "float16":
            float16_bytes = sent_bytes
        assert loss < (1 + loss_tolerance) * expected
        assert sent_bytes <= max_traffic_fraction * float16_bytes


@pytest.mark.soak
def test_diloco_reaches_the_same_loss_with_one_percent_of_the_traffic(training_run):
    write_jsonl(training_run.corpus, make_sentences(20000))
    settings = ["train={steps: 2000, batch: 12}", "model.dropout=0", "log.every=100"]
    training_run.train(*COMMON, *settings)
    diloco = (
        "swarm={mode: diloco, inner_steps: 100, fragments: 2, codec: blockwise8, overlap: true}"
    )
    peers = run_three_peers(training_run, *settings, diloco)
    # The two runs differ by the traffic of 100 synchronous steps.
    short, long = (
        run_three_peers(training_run, *settings, f"train.steps={n}", name=f"n{n}")
        for n in (10, 110)
    )
    sync_bytes = 20 * sum(b.sent_bytes - a.sent_bytes for a, b in zip(short, long, strict=True))
    sent_bytes = sum(peer.sent_bytes for peer in peers)
    loss = read_validation_loss(peers[1].output)
    expected = read_validation_loss(training_run.output)
    print(f"loss {loss:.4f} vs. {expected:.4f}, with {sync_bytes / sent_bytes:.0f}x less traffic")
    assert loss < 1.03 * expected
    assert 100 * sent_bytes < sync_bytes


def test_single_peer_diloco_matches_the_reference(training_run):
    """Three rounds of two inner steps, against torch.optim."""
    model = save_random_gpt2(training_run.directory / "start")
    texts = [text[:32] for text in (" ".join(make_sentences(9, seed)) for seed in range(6))]
    write_jsonl(training_run.corpus, texts)
    settings = [f"model.from={training_run.directory / 'start'}", "tokenizer=bytes", *COMMON]
    settings += ["data={shuffle: false, holdout: 0}", "train={steps: 6, batch: 1}"]
    settings += [
        "optimizer={weight_decay: 0, clip_norm: 0, eps: 1e-3}",
        "schedule={name: constant, warmup: 0}",
    ]
    sequences = run_program(
        "prepare", training_run.recipe, *settings, "--show", 6, "--json"
    ).stdout.splitlines()
    with Swarm(
        training_run, *settings, "swarm={mode: diloco, inner_steps: 2, codec: none}"
    ) as swarm:
        host = swarm.host()
        host.wait_for_exit()

    global_weights = [weight.detach().clone() for weight in model.parameters()]
    inner = torch.optim.AdamW(model.parameters(), lr=3e-3, weight_decay=0, eps=1e-3)
    outer = torch.optim.SGD(global_weights, lr=0.7, momentum=0.9, nesterov=True)
    for step, sequence in enumerate(map(json.loads, sequences), 1):
        inputs, targets = (
            torch.tensor(sequence[key]).split(sequence["segments"]) for key in ("inputs", "targets")
        )
        logits = torch.cat([model(ids[None]).logits[0] for ids in inputs])
        torch.nn.functional.cross_entropy(logits, torch.cat(targets)).backward()
        inner.step()
        inner.zero_grad()
        if step % 2 == 0:
            for weight, local_weight in zip(global_weights, model.parameters(), strict=True):
                weight.grad = weight - local_weight.detach()
            outer.step()
            for weight, local_weight in zip(global_weights, model.parameters(), strict=True):
                local_weight.data.copy_(weight)
    actual = load_exported_model(host.output / "model").parameters()
    assert max((a - b).abs().max() for a, b in zip(actual, global_weights, strict=True)) < 1e-5


def test_a_non_finite_gradient_is_dropped_and_reported(training_run):
    model = save_random_gpt2(training_run.directory / "start", tie_word_embeddings=False)
    model.transformer.wte.weight.data[ord("!")] = 1e38
    model.save_pretrained(training_run.directory / "start")
    write_jsonl(training_run.corpus, ["a" * 32, "!" * 32, "b" * 32, "c" * 32, "d" * 32, "e" * 32])
    settings = [
        f"model.from={training_run.directory / 'start'}",
        "tokenizer=bytes",
        "train={steps: 2, batch: 3}",
    ]
    peers = run_three_peers(training_run, *settings, "data={shuffle: false, holdout: 0}")
    # That peer's entire assignment is dropped, and assignments depend on throughput.
    (dropped,) = map(int, re.findall(r"round 1: dropped (\d) samples of", peers[0].log))
    assert (
        sum(entry["dropped"] for entry in peers[0].contribution_stats["names"].values()) == dropped
    )
    skipped = ["skipped" in line for line in training_run.read_metrics(peers[0].output)]
    assert skipped == [dropped == 3, False]


def test_the_monitor_reports_and_its_checkpoint_restarts_the_swarm(training_run):
    """Both trainers are outbound-only, and their relay is an auxiliary peer with no weights."""
    settings = [*COMMON, "train={steps: 400, batch: 6}", "swarm.codec=powersgd", "swarm.timeout=4"]
    with Swarm(training_run, *settings) as swarm:
        relay = swarm.join("relay", "swarm.role=auxiliary", f"swarm.listen={swarm.address}")
        host = swarm.host("swarm={listen: '', announce: ''}")
        invitation = swarm.invite("observer")
        monitor, ada = swarm.start("monitor", invitation, "observer"), swarm.join("ada")
        ada.wait_for_step(1)
        monitor.wait_for_step(ada.step + 20)
        table = monitor.stop().rsplit("digest", 2)[1]
        for word in ["ada", "host", "relay", "auxiliary", "leader", "client"]:
            assert word in table
        for peer in (host, ada):
            peer.kill()

        saved = monitor.contribution_stats
        late_peer = swarm.join("late")
        restarted = swarm.start("join", invitation, "observer")
        assert_peers_converge([restarted, late_peer])
        relay.wait_for_exit()
    assert f"resuming from step {saved['round'] // 2}" in restarted.log
    assert late_peer.contribution_stats["names"]["ada"] == saved["names"]["ada"]
    assert sum(entry["rows"] for entry in late_peer.contribution_stats["names"].values()) == 400 * 6
