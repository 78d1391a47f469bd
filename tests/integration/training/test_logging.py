"""A run's logging: TensorBoard's events, W&B's client, and the report in a browser."""

import json
import math
import os
import shutil
import signal
import subprocess
import sys
import time

import lxml.html
import pytest
from program import BIN, run_program
from runs import make_sentences, read_jsonl, write_jsonl
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

MARKUP = "</script><img src=x onerror=\"document.title='broken'\"><!--"
SAMPLE = f"sample={{prompt: {json.dumps(MARKUP)}, tokens: 3}}"
OFFLINE = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}


def configure_validation(training_run):
    validation_file = write_jsonl(training_run.directory / "held.jsonl", make_sentences(9, seed=5))
    return [
        f"data.validation.held={validation_file}",
        "eval.every=2",
        "checkpoint={every: 2, keep_last: 9}",
    ]


def read_events(output):
    events = EventAccumulator(str(output / "tensorboard"), size_guidance={"tensors": 0}).Reload()
    return {
        tag: [(event.step, make_ndarray(event.tensor_proto)) for event in events.Tensors(tag)]
        for tag in events.Tags()["tensors"]
    }


def test_tensorboard_reads_each_step_once_across_a_crash(training_run):
    arguments = [*configure_validation(training_run), SAMPLE]
    training_run.train(*arguments)
    for removed in ("checkpoints/step-4", "checkpoints/step-6", "model"):
        shutil.rmtree(training_run.output / removed)
    training_run.train(*arguments, "train.steps=5", "optimizer.lr=0.01", "--allow-changes")
    events = read_events(training_run.output)
    for key in ("loss", "lr", "grad_norm", "tokens_per_s"):
        assert events[f"train/{key}"] == [
            (x["step"], pytest.approx(x[key])) for x in training_run.read_metrics()
        ]
    assert events["eval/held/loss"] == [
        (line["step"], pytest.approx(line["sets"]["held"]["loss"]))
        for line in read_jsonl(training_run.output / "validation.jsonl")
    ]
    assert [step for step, _ in events["samples/text"]] == [2, 4, 5]
    assert events["samples/text"][0][1].item().decode().startswith("    " + MARKUP)


def test_wandb_logs_one_run_across_a_resume(training_run):
    from wandb.proto.wandb_internal_pb2 import Record

    def read_records(file):
        # One block of a LevelDB log: a header, and then each record after a checksum and a length.
        rest = file.read_bytes()[7:]
        assert len(rest) < 32000
        while rest:
            end = 7 + int.from_bytes(rest[4:6], "little")
            yield Record.FromString(rest[7:end])
            rest = rest[end:]

    env = OFFLINE | {"TANDEM_PYTHON": sys.executable, "HOME": str(training_run.directory)}
    arguments = ["log.wandb={project: p, name: n}", "log.every=2", SAMPLE]
    for steps in (2, 4):
        completed = training_run.train(*arguments, f"train.steps={steps}", env=env)
        assert "W&B" not in completed.stderr
    logged = [
        x
        for file in sorted(training_run.output.glob("wandb/offline-*/*.wandb"))
        for x in read_records(file)
    ]
    runs = {(x.run.run_id, x.run.project, x.run.display_name) for x in logged if x.HasField("run")}
    assert runs == {((training_run.output / "wandb.id").read_text(), "p", "n")}
    rows = [
        {
            item.key or "/".join(item.nested_key): json.loads(item.value_json)
            for item in x.history.item
        }
        for x in logged
    ]
    losses = [(row["step"], row["train/loss"]) for row in rows if "train/loss" in row]
    assert losses == [(line["step"], line["loss"]) for line in training_run.read_metrics()]
    assert any(
        "&lt;img" in x.read_text("utf-8")
        for x in training_run.output.glob("wandb/offline-*/**/*.html")
    )


@pytest.mark.parametrize("fault", ["no python", "no package", "no events"])
def test_a_loggers_failure_never_stops_training(training_run, fault):
    (training_run.directory / "wandb.py").write_text("import no_such_package")
    env = OFFLINE | {"TANDEM_PYTHON": sys.executable, "PYTHONPATH": str(training_run.directory)}
    if fault == "no python":
        env["TANDEM_PYTHON"] = str(training_run.directory / "absent")
    if fault == "no events":
        training_run.train("train.steps=1", "log.tensorboard=false")
        (training_run.output / "tensorboard").touch(exist_ok=False)
    completed = training_run.train("log.wandb.project=p", "train.steps=300", env=env)
    assert len(training_run.read_metrics()) == 300
    assert completed.stderr.count("W&B has failed") == 1
    assert "TANDEM_PYTHON" in completed.stderr
    assert ("TensorBoard has failed" in completed.stderr) == (fault == "no events")


def test_phase_times_sum_to_the_step_time(training_run):
    training_run.train("train.steps=20", "log.every=20")
    (timing,), (line,) = (
        read_jsonl(training_run.output / "timing.jsonl"),
        training_run.read_metrics(),
    )
    phase_seconds = [
        timing[key] for key in ("data", "forward", "backward", "exchange", "optimizer")
    ]
    assert sum(phase_seconds) == pytest.approx(line["tokens"] / line["tokens_per_s"], rel=0.2)
    assert min(timing["forward"], timing["backward"], timing["optimizer"]) > 0


def render_page(page):
    """Returns the DOM of `page` after its scripts have run."""
    if not (browser := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking"]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={page.parent}/profile"]
    completed = run_program(*flags, "--dump-dom", page.as_uri(), program=browser, timeout=60)
    return lxml.html.fromstring(completed.stdout)


def test_the_report_compares_runs_and_keeps_markup_as_text(training_run):
    markup_directory = training_run.directory / "<img src=x onerror=alert(1)> & 'b'"
    training_run.train(*configure_validation(training_run), SAMPLE)
    training_run.train("optimizer.lr=0.02", f"output={json.dumps(str(markup_directory))}")
    (markup_directory / "swarm.json").write_text(
        json.dumps({"names": {MARKUP: {"rows": 7, "dropped": 1}}})
    )
    with (markup_directory / "recipe.yaml").open("a") as recipe:
        recipe.write("\nmore: ['lambada=https://ann:secret@example.org/a?key=secret']\n")
    with (markup_directory / "metrics.jsonl").open("a") as log:
        log.write('{"step": 7, "loss": null, "skipped": true}\n{"step": 8, "lo')
    page = training_run.directory / "report.html"
    assert (
        run_program("report", training_run.output, markup_directory, "--output", page).stdout
        == f"{page}\n"
    )
    assert "secret" not in page.read_text()

    document = render_page(page)
    assert document.findtext(".//title") == "Tandem report"
    assert not document.xpath("//img | //*[@src or @href]")
    titles = document.xpath("//h3/text()")
    assert {"Loss", "Learning rate", "Gradient norm", "Tokens per second"} <= set(titles)
    assert {"held.loss", str(markup_directory)} <= set(titles)
    assert all(text.startswith(MARKUP) for text in document.xpath("//pre/text()"))
    assert len(document.xpath("//pre")) == 3
    assert document.xpath("//section[h2='Swarm members']//td/text()") == [
        MARKUP,
        "7",
        "100.0%",
        "1",
    ]
    assert document.xpath("//section[h2='Time per phase']//span[starts-with(., 'forward')]")
    differing = document.xpath("//section[h2='Recipe differences']/div/div/table/tr/td[1]/text()")
    assert "optimizer.lr" in differing
    assert "train.batch" not in differing
    assert [len(x.split()) for x in document.xpath("//div[h3='Loss']//polyline/@points")] == [6, 6]


def test_a_million_step_report_is_small_and_keeps_a_loss_spike(tmp_path):
    with (tmp_path / "metrics.jsonl").open("w") as log:
        for step in range(1, 1_000_001):
            loss = 50 if step == 654_321 else 2 + 8 / math.sqrt(step)
            log.write(f'{{"step":{step},"loss":{loss:.5f},"lr":1e-4,"tokens":{step * 64}}}\n')
    page = tmp_path / "report.html"
    run_program("report", tmp_path, "--output", page)
    assert page.stat().st_size < 300_000
    document = render_page(page)
    assert "1,000,000" in document.xpath("//td/text()")
    assert "50" in document.xpath("//div[h3='Loss']//text/text()")


def test_report_follow_refreshes_and_overwrites_only_a_report(training_run):
    training_run.train()
    page = training_run.directory / "live.html"

    def wait_for_text(text):
        deadline = time.monotonic() + 30
        while not page.exists() or text not in page.read_text():
            assert time.monotonic() < deadline
            time.sleep(0.05)

    command = [
        BIN / "tandem",
        "report",
        training_run.output,
        "--output",
        page,
        "--follow",
        "--every",
        "1",
    ]
    with subprocess.Popen(command) as report_process:
        try:
            wait_for_text('"reload":1')
            training_run.train("train.steps=9")
            wait_for_text('"step":9')
        finally:
            os.kill(report_process.pid, signal.SIGTERM)
    assert report_process.returncode == 0
    assert '"reload":0' in page.read_text()
    assert (
        "is not a report"
        in run_program(
            "report", training_run.output, "--output", training_run.corpus, status=2
        ).stderr
    )
    assert (
        "has no metrics.jsonl"
        in run_program("report", training_run.directory, "--output", page, status=2).stderr
    )
