"""Defaults that depend on the data: splits, holdout, sequence length, batch size and `eval`'s."""

import json
import os
import re

import pytest
from program import ROOT
from records import CHATML, CONFIG, Workspace, make_messages
from runs import read_jsonl

DEFAULT_HOLDOUT = "data.holdout=auto"


@pytest.fixture
def workspace(tmp_path):
    return Workspace(tmp_path)


def make_completions(prefix, count):
    return [{"prompt": f"{prefix}{i:04}", "completion": "y"} for i in range(count)]


def get_prompts(examples):
    return {example.split("[")[0] for example in examples}


def test_the_holdout_is_sampled_from_all_files(workspace):
    workspace.write("data/a.jsonl", make_completions("a", 1000))
    workspace.write("data/z.jsonl", make_completions("z", 40))
    examples = workspace.get_examples("data", DEFAULT_HOLDOUT, "data.objective=completion")
    held_out = {f"a{i:04}" for i in range(1000)} - get_prompts(examples)
    assert len(examples) == 988
    assert sum(example.startswith("z") for example in examples) >= 32
    assert len({prompt[2] for prompt in held_out}) >= 8


def test_the_holdout_of_one_long_document_is_evenly_sampled(workspace):
    lines = [f"{i:05}\n" for i in range(40_000)]
    examples = workspace.get_examples(workspace.write("a.txt", "".join(lines)), DEFAULT_HOLDOUT)
    text = "".join(re.sub(r"[][]", "", example)[:-1] for example in examples)
    missing = set(lines) - set(text.splitlines(keepends=True))
    assert 1800 < len(missing) < 2200
    assert len({int(line) // 10_000 for line in missing}) >= 3


def test_no_mixture_set_trains_on_another_sets_holdout(workspace):
    for name in "abs":
        workspace.write(f"{name}.jsonl", make_completions(name, 200))
    workspace.write("copy.jsonl", make_completions("s", 200))
    common = ["data.objective=completion", "data.holdout=0.2", "data.length=6"]
    sets = ["[a.jsonl, s.jsonl]", "[copy.jsonl, b.jsonl]"]
    shared = {f"s{i:04}" for i in range(200)}
    held_out = [shared - get_prompts(workspace.get_examples(paths, *common)) for paths in sets]
    mixture = [f"data.mixture={{x: {sets[0]}, y: {sets[1]}}}", "data.weights={x: 1, y: 1}"]
    trained = get_prompts(workspace.get_examples(None, *mixture, *common))
    assert held_out[0] != held_out[1]
    assert shared - trained == held_out[0] | held_out[1]


def test_a_directory_trains_on_neither_other_splits_nor_validation_files(workspace):
    for name in ("train.jsonl", "extra.jsonl", "test.jsonl", "mine.jsonl"):
        workspace.write(f"data/{name}", [{"text": name[:2]}])
    workspace.write("data/README.md", "About the data")
    examples = workspace.get_examples("data", "data.validation=data/mine.jsonl")
    assert examples == ["e[x$]", "t[r$]"]
    assert "2 files of another split" in workspace.log


def test_many_validation_sets_do_not_multiply_the_work_per_file(workspace):
    for i in range(3000):
        workspace.write(f"data/{i}.txt", "ab")
    sets = {f"v{i}": workspace.write(f"v{i}.txt", "cd") for i in range(100)}

    def measure_seconds(validation):
        arguments = ["data.train=data", f"data.validation={json.dumps(validation)}"]
        workspace.run("prepare", "recipe.yaml", *arguments)
        start = sum(os.times()[2:4])
        workspace.run("prepare", "recipe.yaml", *arguments, fork=False)
        return sum(os.times()[2:4]) - start

    assert measure_seconds(sets) < 2 * measure_seconds({"v0": "v0.txt"})


@pytest.mark.parametrize("objective", ["completion", "chat"])
def test_the_default_length_fits_the_longest_record(workspace, objective):
    workspace.write("config.json", json.dumps(CONFIG | {"n_positions": 4096}))
    answers = ["b", "b" * 3000, "b" * 5000]
    records = [{"prompt": "a", "completion": answer} for answer in answers]
    arguments = [f"data.objective={objective}"]
    if objective == "chat":
        records = [{"messages": make_messages("a", answer)} for answer in answers]
        arguments.append(CHATML)
    examples = workspace.get_examples(workspace.write("a.jsonl", records), *arguments)
    assert [example[-2] in "$>" for example in examples] == [True, True, False]
    assert "33.3% of the records (1 of 3) are truncated" in workspace.log


def test_few_short_conversations_get_a_useful_number_of_steps(workspace):
    workspace.write("config.json", json.dumps(CONFIG | {"n_positions": 2048}))
    records = [{"messages": make_messages(f"Question {i}?", "Answer. " * 5)} for i in range(300)]
    arguments = [f"data.train={workspace.write('a.jsonl', records)}", CHATML, "data.objective=chat"]
    workspace.run("train", "recipe.yaml", *arguments, "log.every=1")
    step_count = len(read_jsonl(workspace.directory / "run/metrics.jsonl"))
    assert 40 <= step_count <= 100
    # The run keeps its resolved values, although a longer run would resolve to others.
    workspace.run("train", "recipe.yaml", *arguments, f"train.steps={step_count + 2}")


def test_a_run_keeps_its_holdout_when_validation_is_added(training_run):
    training_run.train("train.steps=3")
    (training_run.directory / "other.txt").write_text("the cat sees a dog")
    log = training_run.train(f"data.validation={training_run.directory / 'other.txt'}").stderr
    assert "resuming from step 3" in log and "holdout" in log


def test_a_run_inside_its_data_directory_resumes(workspace):
    workspace.write("data/a.txt", "some text to train on")
    arguments = ["train", "recipe.yaml", "data.train=data", "output=data/run", "data.length=4"]
    workspace.run(*arguments, "train.steps=1")
    assert "resuming from step 1" in workspace.run(*arguments, "train.steps=2").stderr


def test_eval_reuses_the_runs_objective_and_fields(workspace):
    path = workspace.write("a.jsonl", [{"q": f"{i}+1=", "a": str(i + 1)} for i in range(9)])
    data = f"data={{train: {path}, validation: {path}, input_field: q, target_field: a}}"
    arguments = [data, "data.objective=completion", "train.steps=2", "train.precision=fp32"]
    workspace.run("train", "recipe.yaml", *arguments)
    last_validation = read_jsonl(workspace.directory / "run/validation.jsonl")[-1]
    expected = last_validation["sets"]["validation"]
    workspace.write("b.txt", "abc")
    for model in ("run", "run/model"):
        arguments = ["--data", path, "--data", "b.txt", "--precision=fp32", "--json"]
        results = json.loads(workspace.run("eval", model, *arguments).stdout)
        assert results[path] == pytest.approx(expected, rel=1e-4)
        assert results["b.txt"]["tokens"] == 3


def test_the_generation_task_applies_the_chat_template(workspace):
    path = workspace.write("a.jsonl", [{"messages": make_messages("Hi", "Ahoy")}])
    arguments = [f"data.train={path}", CHATML, "data.objective=chat", "model.set.n_embd=32"]
    workspace.run(
        "train", "recipe.yaml", *arguments, "train={steps: 60, batch: 1}", "optimizer.lr=0.02"
    )
    workspace.write("b.jsonl", [{"prompt": "Hi", "completion": "Ahoy"}])
    for data in ("b.jsonl", path):
        completed = workspace.run("eval", "run/model", "--task", f"generation={data}", "--json")
        assert json.loads(completed.stdout)["generation"]["exact_match"] == 1


@pytest.mark.parametrize(
    ("assignment", "advice"),
    [
        ("train.gradient_accumulation_steps=4", "set train.batch"),
        ("lora.dropout=0.1", "adapters have no dropout"),
        ("train.warmup_steps=4", "use schedule.warmup"),
    ],
)
def test_another_trainers_key_gets_its_equivalent(workspace, assignment, advice):
    error = workspace.get_error("a.txt", assignment)
    assert advice in error and "did you mean" not in error


def test_advice_for_other_trainers_keys_names_only_real_options(workspace):
    source = (ROOT / "src/tandem/train/config/foreign_keys.cpp").read_text()
    options = workspace.run("train", "--options").stdout
    advice = " ".join(re.findall(r'^ *(?:{"[^"]*", )?"(.*)"(?:}+[,;])?$', source, re.MULTILINE))
    names = re.findall(r"\b[a-z]+(?:\.[a-z_0-9]+)+", advice)
    assert len(names) > 30
    assert [name for name in names if f"`{name}`" not in options] == []
