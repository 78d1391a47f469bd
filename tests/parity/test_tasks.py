"""Tasks against lm-evaluation-harness, sacrebleu and rouge-score, and as validation metrics."""

import json
import math
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import sacrebleu
import torch
import transformers
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from program import measure_peak_memory, run_program
from rouge_score.rouge_scorer import RougeScorer
from runs import (
    DEVICE,
    EOS_TOKEN_ID,
    LAYOUT_INDEPENDENT_DROPOUT,
    make_sentences,
    read_jsonl,
    save_random_gpt2,
    write_jsonl,
)

from bench.baselines import harness

FLOAT32 = ("--precision", "fp32", "--device", DEVICE)


def make_records(name, count=13):
    """Returns synthetic records with the fields and irregularities of the dataset `name`."""
    rng, texts = random.Random(name), iter(make_sentences(12 * count, seed=1))

    def take_sentences(number):
        return [next(texts) for _ in range(number)]

    def make_record():
        a, b, c = take_sentences(3)
        if name == "lambada":
            return {"text": f"{a}\n\n{b} é {c[:-1]}"}
        if name == "piqa":
            return {"goal": "{{ x }} " + a, "sol1": b + " ", "sol2": "ñ" + c, "label": len(a) % 2}
        if name == "hellaswag":
            start = {"activity_label": "Home", "ctx_a": f"[header] {a} [title] {b} [step] {c}"}
            endings = [f"{text} [substeps] x  y " for text in take_sentences(4)]
            ctx_b = rng.choice(["", "the MAN"])
            return start | {"ctx_b": ctx_b, "endings": endings, "label": str(len(a) % 4)}
        if name == "winogrande":
            options = {"option1": "Ann", "option2": "the dog", "answer": rng.choice("12")}
            return {"sentence": f"{a} _ {b}"} | options
        if name == "mathqa":
            options = "a ) 1,200 , b ) 2.5 % , c ) a ) 3 , d ) $ 4 , e ) none of these"
            return {"Problem": a, "options": options, "correct": rng.choice("abcde")}
        if name == "pubmedqa":
            decision = rng.choice(["yes", "no", "maybe"])
            return {
                "CONTEXTS": [a, b, *take_sentences(6)],
                "QUESTION": c,
                "final_decision": decision,
            }
        labels = rng.choice(["ABCD", "123"])
        choices = {"text": take_sentences(len(labels)), "label": list(labels)}
        return {"question": a, "choices": choices, "answerKey": rng.choice(labels)}

    return [make_record() for _ in range(count)]


def write_records(path, records):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(records), path, row_group_size=5)
    else:
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def evaluate(model, *arguments, **options):
    return json.loads(run_program("eval", model, *arguments, *FLOAT32, "--json", **options).stdout)


def export_with_tokenizer(model, directory, *tokenizer):
    run_program("export", model, directory, "--tokenizer", *tokenizer)
    return directory


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A model whose maximum sequence length is too short for the longer prompts."""
    directory = tmp_path_factory.mktemp("model")
    save_random_gpt2(directory / "bare", n_positions=128)
    return export_with_tokenizer(directory / "bare", directory / "with_tokenizer", "bytes")


@pytest.fixture(scope="module")
def lm_eval_model(model):
    return HFLM(str(model), device="cpu", dtype="float32", batch_size=4)


def assert_matches_lm_eval(directory, lm_eval_model, name, file, records, shots=0):
    out = file.with_name("records.jsonl")
    actual = evaluate(directory, "--task", f"{name}={file}", "--shots", shots, "--records", out)[
        name
    ]
    metrics, expected = harness.evaluate(lm_eval_model, harness.make_task(name, records, shots))
    for line, choices in zip(read_jsonl(out), expected, strict=True):
        assert line["log_likelihoods"] == pytest.approx([x for x, _ in choices], rel=2e-5, abs=2e-4)
        assert line["greedy"] == [greedy for _, greedy in choices]
    metrics.pop("perplexity_stderr", None)  # lm-eval's is a random bootstrap
    assert {key: actual[key] for key in metrics} == pytest.approx(metrics, rel=1e-3)
    assert actual["records"] == len(records)


@pytest.mark.parametrize(
    ("name", "suffix", "shots"),
    [(name, ".jsonl", 0) for name in harness.FILES]
    + [("arc_easy", ".parquet", 0), ("hellaswag", ".parquet", 1)]
    + [("piqa", ".parquet", 2), ("winogrande", ".jsonl", 2)],
)
def test_each_task_agrees_with_lm_eval(model, lm_eval_model, tmp_path, name, suffix, shots):
    records = make_records(name)
    assert_matches_lm_eval(
        model,
        lm_eval_model,
        name,
        write_records(tmp_path / f"data{suffix}", records),
        records,
        shots,
    )


@pytest.mark.parametrize("t5", ["google-t5/t5-small"], indirect=True)
def test_an_encoder_decoder_agrees_with_lm_eval(t5, tmp_path):
    records = make_records("arc_easy", 4)
    lm_eval_model = HFLM(str(t5), device="cpu", dtype="float32")
    assert_matches_lm_eval(
        t5, lm_eval_model, "arc_easy", write_records(tmp_path / "data.jsonl", records), records
    )


def test_gpt2_agrees_with_lm_eval_and_is_close_in_bf16(gpt2, tmp_path):
    texts = ["They flew from Los Angeles to New York", "One, two, three, four, five, zebra"]
    records = [{"text": text} for text in texts]
    file = write_records(tmp_path / "data.jsonl", records)
    assert_matches_lm_eval(
        gpt2, HFLM(str(gpt2), device="cpu", dtype="float32"), "lambada", file, records
    )
    fp32_results = read_jsonl(tmp_path / "records.jsonl")
    assert [line["greedy"] for line in fp32_results] == [[True], [False]]
    out = tmp_path / "bf16.jsonl"
    run_program("eval", gpt2, "--task", f"lambada={file}", "--precision", "bf16", "--records", out)
    for bf16_result, line in zip(read_jsonl(out), fp32_results, strict=True):
        assert bf16_result["log_likelihoods"] == pytest.approx(line["log_likelihoods"], abs=0.1)


def test_results_do_not_depend_on_the_batch_or_the_ranks(model, tmp_path):
    text = write_jsonl(tmp_path / "text.jsonl", make_sentences(13))
    arguments = ["--data", text, "data.length=32", "--task", f"perplexity={text}"]
    pairs = [{"input": a, "target": a} for a in make_sentences(5)]
    (tmp_path / "echo.yaml").write_text("{base: generation, max_tokens: 9, data: pairs.jsonl}")
    write_records(tmp_path / "pairs.jsonl", pairs)
    arguments += ["--task", tmp_path / "echo.yaml"]
    for name in ("lambada", "hellaswag"):
        arguments += [
            "--task",
            f"{name}={write_records(tmp_path / f'{name}.jsonl', make_records(name))}",
        ]
    first = evaluate(model, *arguments)
    for extra_arguments in (
        ["--batch", 1],
        ["parallel.processes=3"],
        ["parallel={processes: 4, tensor: 2}"],
    ):
        for name, metrics in evaluate(model, *arguments, *extra_arguments).items():
            assert metrics == pytest.approx(first[name], rel=1e-4), (extra_arguments, name)


def test_original_dataset_formats_have_the_same_results(model, tmp_path):
    def evaluate_file(name, file):
        return evaluate(model, "--task", f"{name}={file}")

    records = make_records("piqa")
    expected = evaluate_file("piqa", write_records(tmp_path / "clean.jsonl", records))
    floats = [record | {"label": float(record["label"])} for record in records]
    assert evaluate_file("piqa", write_records(tmp_path / "pandas.jsonl", floats)) == expected
    labels = "".join(f"{record.pop('label')}\r\n" for record in records)
    (tmp_path / "valid-labels.lst").write_text("\ufeff" + labels + "\r\n")
    lines = "\r\n\r\n".join(map(json.dumps, records))
    (tmp_path / "valid.JSONL").write_text("\ufeff" + lines)
    assert evaluate_file("piqa", tmp_path / "valid.JSONL") == expected
    (tmp_path / "valid-labels.lst").write_text(labels + "1\n")
    completed = run_program("eval", model, "--task", f"piqa={tmp_path / 'valid.JSONL'}", status=2)
    assert "more labels" in completed.stderr

    records = make_records("pubmedqa")
    expected = evaluate_file("pubmedqa", write_records(tmp_path / "lines.json", records))
    for indent, document in [(4, dict(enumerate(records))), (None, records)]:
        (tmp_path / "all.json").write_text(json.dumps(document, indent=indent))
        assert evaluate_file("pubmedqa", tmp_path / "all.json") == expected
    for record in records:
        record |= {"context": {"contexts": record.pop("CONTEXTS")}, "question": record["QUESTION"]}
    assert evaluate_file("pubmedqa", write_records(tmp_path / "hub.parquet", records)) == expected


@pytest.mark.parametrize(
    ("definition", "message"),
    [
        ("bass: piqa", "did you mean base?"),
        ("base: pika", "did you mean piqa?"),
        ("context: x", "needs `choices` and an `answer`"),
        ("{base: piqa, context: '{{ gaol }}'}", "data.jsonl:1: the record does not fit `context`"),
        ("{base: piqa, context: '{{ goal'}", "is not a valid template"),
        ("""{base: piqa, context: '{% include "data.jsonl" %}'}""", "not found"),
        ("""{base: piqa, context: '{{ sub(goal, "(", "") }}'}""", "bad regular expression"),
        ("{base: piqa, context: '{{ goal | capitalize }}'}", "use `sentence_case`"),
        ("{base: piqa, answer: '2'}", "from 0 to 1"),
        ("{base: piqa, choices: '{{ goal }}'}", "a list of two or more"),
        ("{base: piqa, choices: [a, " + "b" * 200 + "]}", "has 201 tokens"),
        ("{base: piqa, shots: 13, examples: []}", "13 shots need 14 records"),
        ("{base: perplexity, field: goal, window: 129}", "the model's context length, 128"),
    ],
)
def test_an_invalid_task_definition_is_reported(model, tmp_path, definition, message):
    (tmp_path / "custom.yaml").write_text(definition)
    data = write_records(tmp_path / "data.jsonl", make_records("piqa"))
    assert (
        message
        in run_program("eval", model, f"--task={tmp_path}/custom.yaml={data}", status=2).stderr
    )


def test_perplexity_agrees_with_lm_eval_and_supports_a_sliding_window(
    model, lm_eval_model, tmp_path
):
    texts = [" ".join(make_sentences(count, count)) + " é\n" for count in (1, 7, 30)]
    file = write_jsonl(tmp_path / "text.jsonl", [*texts, " "])
    requests = [Instance("loglikelihood_rolling", {}, (text,), 0) for text in texts]
    loss = -sum(lm_eval_model.loglikelihood_rolling(requests))
    size, words = len("".join(texts).encode()), sum(len(text.split()) + 1 for text in texts)
    assert evaluate(model, "--task", f"perplexity={file}", "--stride", 128)["perplexity"] == (
        pytest.approx(
            {
                "perplexity": math.exp(loss / size),
                "word_perplexity": math.exp(loss / words),
                "byte_perplexity": math.exp(loss / size),
                "bits_per_byte": loss / size / math.log(2),
                "tokens": size,
            },
            rel=1e-4,
        )
    )
    (tmp_path / "long.txt").write_text(texts[2])
    ids, loss = torch.tensor([EOS_TOKEN_ID, *texts[2].encode()]), 0
    for target in range(1, len(ids)):
        window = ids[max(0, target - 128) : target]
        loss -= lm_eval_model.model(window[None]).logits[0, -1].log_softmax(0)[ids[target]].item()
    actual = evaluate(model, "--task", f"perplexity={tmp_path / 'long.txt'}", "--stride", 1)
    assert actual["perplexity"]["perplexity"] == pytest.approx(
        math.exp(loss / (len(ids) - 1)), 1e-5
    )


def test_bleu_and_rouge_agree_with_their_packages(training_run):
    completions = [
        "The cat's 3.5-kg ball, isn't &amp; red (no)!",
        "Über 1,000 dogs - see a/b: café...",
        "one two one two one",
    ]
    write_records(
        training_run.corpus,
        [{"prompt": f"{i}:", "completion": text} for i, text in enumerate(completions)] * 9,
    )
    training_run.train(
        "train.steps=250", "data={objective: completion, length: 64}", "model.dropout=0"
    )
    rng, references = random.Random(0), []
    for text in completions * 8:
        words = [rng.choice([word, word, word, word.upper(), "x,"]) for word in text.split()]
        references.append(rng.choice([" ", "\u00a0", "\n"]).join(words[rng.randrange(3) :]))
    references[:2] = completions[0], ""
    records = [{"input": f"{i % 3}:", "target": text} for i, text in enumerate(references)]
    write_records(training_run.directory / "pairs.jsonl", records)
    task, out = training_run.directory / "say.yaml", training_run.directory / "out.jsonl"
    task.write_text("{base: generation, max_tokens: 60, data: pairs.jsonl}")
    actual = evaluate(training_run.output, "--task", task, "--records", out)["say"]
    texts = [line["text"] for line in read_jsonl(out)]
    assert texts[:3] == completions
    assert 5 < actual["bleu"] == pytest.approx(sacrebleu.corpus_bleu(texts, [references]).score)
    scores = list(map(RougeScorer(["rouge1", "rouge2", "rougeL"]).score, references, texts))
    for name in scores[0]:
        assert actual[name] == pytest.approx(sum(score[name].fmeasure for score in scores) / 24)
    assert actual["exact_match"] == pytest.approx(sum(map(str.__eq__, texts, references)) / 24)
    for limit in (1, 2, 3):  # smoothing affects BLEU at these sizes
        expected = sacrebleu.corpus_bleu(texts[:limit], [references[:limit]]).score
        result = evaluate(training_run.output, "--task", task, "--limit", limit)
        assert result["say"]["bleu"] == pytest.approx(expected)
    task.write_text("{base: generation, max_tokens: 60, data: pairs.jsonl, until: [ball, '3.5']}")
    evaluate(
        training_run.output,
        "--task",
        task,
        "--limit",
        1,
        "--records",
        training_run.directory / "stopped.jsonl",
    )
    assert read_jsonl(training_run.directory / "stopped.jsonl")[0]["text"] == "The cat's"


def test_masked_and_order_accuracy_use_the_argmax(tmp_path):
    """Each head is set to predict one class, whose frequency then follows from the loss."""
    text = write_jsonl(tmp_path / "t.jsonl", [" ".join(make_sentences(6, i)) for i in range(40)])
    (tmp_path / "recipe.yaml").write_text(
        "model: {set: {model_type: albert, hidden_size: 16, num_attention_heads: 2,"
        " intermediate_size: 16, num_hidden_layers: 1}}\n"
        f"tokenizer: bytes\ndata: {{train: {text}, length: 64}}\ntrain: {{steps: 1}}\n"
        f"output: {tmp_path / 'run'}"
    )
    run_program("train", tmp_path / "recipe.yaml")
    directory, results = tmp_path / "run/model", []
    albert = transformers.AutoModelForPreTraining.from_pretrained(directory)
    for order in (0, 1):
        with torch.no_grad():
            for parameter in albert.parameters():
                parameter.zero_()
            albert.predictions.decoder.bias[ord("a")] = 9
            albert.sop_classifier.classifier.bias[order] = 1
        albert.save_pretrained(directory)
        results += evaluate(directory, "--data", text, "data.length=64").values()
    total = math.log(math.exp(9) + albert.config.vocab_size - 1)
    assert 0.02 < results[0]["accuracy"] == pytest.approx((total - results[0]["loss"]) / 9, 1e-4)
    assert 0.3 < results[0]["order_accuracy"] == pytest.approx(1 - results[1]["order_accuracy"])


def test_task_memory_is_independent_of_dataset_size(tmp_path):
    save_random_gpt2(tmp_path / "model", n_embd=8, n_layer=1)

    def measure_peak(count):
        data = write_records(tmp_path / "data.jsonl", make_records("piqa", 50) * count)
        text = tmp_path / "text.txt"
        text.write_text(" ".join(make_sentences(1600)) * count)
        command = ["eval", tmp_path / "model", "--tokenizer=bytes", "--stride=64", "--device=cpu"]
        return measure_peak_memory(*command, f"--task=piqa={data}", f"--task=perplexity={text}")

    assert measure_peak(200) < measure_peak(2) + 15_000 * 1024


@pytest.mark.parametrize("metric", ["acc", "perplexity"])
def test_a_task_metric_selects_the_best_checkpoint(training_run, metric):
    data = write_jsonl(
        training_run.directory / "last.jsonl", ["the cat and a", "a red ball and", "a a"]
    )
    settings = f"eval={{tasks: [lambada={data}], every: 5, best: lambada.{metric}}}"
    training_run.train(settings, "train.steps=40", "optimizer.lr=0.02", "checkpoint.keep_best=true")
    lines = read_jsonl(training_run.output / "validation.jsonl")
    assert [line["step"] for line in lines] == list(range(0, 41, 5))
    best = (max if metric == "acc" else min)(lines[1:], key=lambda x: x["tasks"]["lambada"][metric])
    assert (training_run.output / "best").resolve().name == f"step-{best['step']}"
    again = run_program(
        "eval", training_run.output / "best", "--task", f"lambada={data}", "--json"
    ).stdout
    assert json.loads(again)["lambada"] == pytest.approx(best["tasks"]["lambada"], rel=1e-3)


def test_task_metrics_in_training_are_independent_of_the_layout(training_run):
    data = write_jsonl(
        training_run.directory / "last.jsonl", [f"a {text}" for text in make_sentences(13)]
    )
    results = []
    for layout in ("{processes: 1}", "{processes: 4, tensor: 2}"):
        training_run.train(
            f"eval.tasks=lambada={data}",
            f"parallel={layout}",
            "train.precision=fp32",
            LAYOUT_INDEPENDENT_DROPOUT,
            "--restart",
        )
        results.append(read_jsonl(training_run.output / "validation.jsonl")[-1]["tasks"]["lambada"])
    assert results[1] == pytest.approx(results[0], rel=1e-3)


def test_an_invalid_task_or_metric_is_rejected_before_the_run(training_run):
    data = write_records(training_run.directory / "data.jsonl", [{"text": "a b"}, {"txt": "c"}])
    assert "data.jsonl:2" in training_run.train(f"eval.tasks=lambada={data}", status=2).stderr
    settings = f"eval={{tasks: lambada={data}, task_limit: 1, best: lambada.ac}}"
    assert "lambada.acc, lambada.perplexity" in training_run.train(settings, status=2).stderr
    assert not training_run.output.exists()
