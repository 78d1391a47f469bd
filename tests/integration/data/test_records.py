"""Record formats and schemas: every field with training content is used, or rejected by name."""

import csv
import gzip
import io
import json
import random
import struct

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from records import CHATML, CONFIG, Workspace, make_messages
from tokenization import train_bpe_tokenizer
from tokenizers import processors

ALPACA = [
    {"instruction": "Translate.", "input": "door", "output": "porte"},
    {"instruction": "Name a metal.", "input": "", "output": "Tin."},
]
CHAT = make_messages("Hi", "Yo")
CHAT_EXAMPLE = "<user\nHi>\n<assistant\n[Yo>]"
SYSTEM = "<system\nBe brief.>\n"


@pytest.fixture
def workspace(tmp_path):
    return Workspace(tmp_path)


def make_parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


@pytest.mark.parametrize("flag", [{"weight": 0}, {"weight": 0.0}, {"train": False}])
def test_a_turn_without_weight_is_only_context(workspace, flag):
    messages = make_messages("a", "b", "c", "d")
    messages[1] |= flag
    messages[3] |= {"weight": 1}
    path = workspace.write("a.jsonl", [{"messages": messages}])
    assert workspace.get_examples(path, CHATML, "data.objective=chat") == [
        "<user\na>\n<assistant\nb>\n<user\nc>\n<assistant\n[d>]"
    ]


CONVERSATIONS = {
    "sharegpt": {
        "conversations": [
            {"from": "system", "value": "Be brief.", "weight": None},
            {"from": "human", "value": "Hi", "weight": 0},
            {"from": "gpt", "value": "Yo", "weight": 1},
        ]
    },
    "content parts": {
        "messages": [
            {"role": "developer", "content": "Be brief."},
            *make_messages(make_parts("H", "i"), make_parts("Yo")),
        ]
    },
    "system field": {"system": "Be brief.", "messages": CHAT},
    "repeated prompt": {"system": "Be brief.", "prompt": "Hi", "messages": CHAT, "id": 7},
    "prompt and completion": {"system": "Be brief.", "prompt": CHAT[:1], "completion": CHAT[1:]},
    "alpaca": {"system": "Be brief.", "instruction": "Hi", "output": "Yo", "text": "### Hi ### Yo"},
}


@pytest.mark.parametrize("schema", CONVERSATIONS)
def test_conversation_schemas(workspace, schema):
    path = workspace.write("a.jsonl", [CONVERSATIONS[schema]])
    assert workspace.get_examples(path, CHATML) == [SYSTEM + CHAT_EXAMPLE]
    assert "the objective is chat" in workspace.log


def test_assistant_turns_of_a_prompt_are_only_context(workspace):
    messages = make_messages("a", "b", "c", "d")
    path = workspace.write("a.jsonl", [{"prompt": messages[:3], "completion": messages[3:]}])
    (example,) = workspace.get_examples(path, CHATML)
    assert example.count("[") == 1 and example.endswith("[d>]")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", ALPACA),
        ("a.json", json.dumps(ALPACA)),
        ("A.JSON", "\ufeff" + json.dumps(ALPACA, indent=2).replace("\n", "\r\n")),
        ("a.json.gz", gzip.compress(json.dumps(ALPACA).encode())),
        ("a.csv", "Instruction,Input,Output\nTranslate.,door,porte\nName a metal.,,Tin."),
    ],
    ids=["lines", "array", "windows", "gzip", "csv"],
)
def test_alpaca_keeps_its_input(workspace, name, content):
    assert workspace.get_examples(workspace.write(name, content)) == [
        "Translate.\n\ndoor\n\n[porte$]",
        "Name a metal.\n\n[Tin.$]",
    ]
    assert "recognized Alpaca instructions" in workspace.log


def test_a_number_is_a_completion(workspace):
    path = workspace.write("a.jsonl", [{"prompt": "2+2=", "completion": 4, "source": "x"}])
    assert workspace.get_examples(path) == ["2+2=[4$]"]
    assert "(ignoring the fields source); the objective is completion" in workspace.log


def make_edge_case_texts():
    """Enough to span several of the readers' blocks, and one text that is larger than a block."""
    generator = random.Random(0)
    parts = ["a", " b", ",", ";", "\t", '"', "\n", "\\", "}", "{", "NA"]
    texts = [
        "x" + "".join(generator.choices(parts, k=generator.randrange(60))) for _ in range(3000)
    ]
    return [*texts[:1500], 'y,"\n' * 40_000, *texts[1500:]]


@pytest.mark.parametrize(
    ("name", "dialect"),
    [
        ("a.csv", {}),
        ("a.csv", {"delimiter": ";"}),
        ("a.tsv", {"delimiter": "\t"}),
        ("a.json", None),
    ],
)
def test_tables_written_by_python_load_the_same_documents(workspace, name, dialect):
    records = [{"id": i, "body": text} for i, text in enumerate(make_edge_case_texts())]
    content = io.StringIO()
    if dialect is None:
        json.dump(records, content, indent=1)
    else:
        writer = csv.DictWriter(content, ["id", "body"], **dialect)
        writer.writeheader()
        writer.writerows(records)
    path = workspace.write(name, "\ufeff" + content.getvalue() + "\r\n \r\n")
    expected = workspace.get_examples(workspace.write("expected.jsonl", records), "data.field=body")
    assert workspace.get_examples(path, "data.field=body") == expected


def test_a_tsv_of_completions(workspace):
    path = workspace.write("a.tsv", 'prompt\tcompletion\nA 5" nail is\t 007\n\t\n')
    assert workspace.get_examples(path) == ['A 5" nail is[ 007$]']


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "id,text\n1,a,b\n", "`1,a,b` has 3 fields, but the header has 2"),
        ("a.csv", 'id,text\n1,"a\n2,b\n', "row 2: a double quote"),
        ("a.tsv", 'id\ttext\n1\t"Yes," she said\n', "row 2: the value"),
        ("a.csv", "text,text\na,b\n", "two columns named 'text'"),
        ("a.csv", "id,text\n1,é\n".encode("cp1252"), "a.csv:2: the byte 0xE9"),
        ("a.json", '[{"text": "a"},\n{"text": "b"}', "a.json:2: the file ends before"),
        ("a.arrow", b"ARROW1\0\0", "cannot be read as Arrow"),
        ("a.bin", struct.pack("<8i", *range(1, 9)), "wider integers"),
        ("a.bin", struct.pack("<2H", 1, 300), "the id 300 is outside"),
    ],
)
def test_a_malformed_file_is_rejected_with_its_cause(workspace, name, content, message):
    assert message in workspace.get_error(workspace.write(name, content))


def make_chat_with_answer_keys(**keys):
    return {"messages": [CHAT[0], CHAT[1] | keys]}


@pytest.mark.parametrize(
    ("record", "name"),
    [
        ({"messages": CHAT, "tools": [{"type": "function"}]}, "'tools'"),
        (
            make_chat_with_answer_keys(content=None, tool_calls=[{"type": "function"}]),
            "`tool_calls`",
        ),
        (make_chat_with_answer_keys(function_call={"name": "f"}), "`function_call`"),
        (make_chat_with_answer_keys(thinking="Hm."), "`thinking`"),
        (make_chat_with_answer_keys(name="Ada"), "`name`"),
        (make_chat_with_answer_keys(weight=0.5), "`weight` is 0.5"),
        (make_chat_with_answer_keys(role="tool"), "role 'tool'"),
        (make_chat_with_answer_keys(content=[{"type": "image_url"}]), "image_url"),
        ({"prompt": "a", "completion": "b", "label": False}, "'label'"),
        ({"instruction": "a", "output": "b", "context": "c"}, "'context'"),
    ],
)
def test_unsupported_content_is_rejected_by_name(workspace, record, name):
    error = workspace.get_error(workspace.write("a.jsonl", [{"messages": CHAT}, record]), CHATML)
    assert "a.jsonl:2" in error and name in error


def test_named_fields_discard_others_only_on_request(workspace):
    path = workspace.write("a.jsonl", ALPACA[:1])
    fields = ["data.input_field=instruction", "data.target_field=output"]
    assert "'input' would be" in workspace.get_error(path, *fields, "data.objective=completion")
    examples = workspace.get_examples(path, *fields, "data.ignore_fields=input")
    assert examples == ["Translate.[porte$]"]


def test_preference_data_gets_no_suggestion_that_drops_the_prompt(workspace):
    path = workspace.write("a.jsonl", [{"prompt": CHAT[:1], "chosen": CHAT[1:], "rejected": []}])
    for arguments in ([], ["data.input_field=chosen"]):
        error = workspace.get_error(path, CHATML, "data.objective=chat", *arguments)
        assert "preference data" in error and "input_field" not in error


def test_parquet_with_json_messages(workspace):
    messages = pa.array([json.dumps(message) for message in CHAT], pa.json_())
    table = pa.table({"messages": pa.ListArray.from_arrays([0, 2], messages)})
    pq.write_table(table, workspace.directory / "a.parquet")
    assert workspace.get_examples("a.parquet", CHATML, "data.objective=chat") == [CHAT_EXAMPLE]


def test_a_saved_dataset_loads_its_train_split(workspace):
    import datasets

    splits = {
        name: datasets.Dataset.from_list([{"messages": make_messages("Hi", text)}] * 2)
        for name, text in (("train", "Yo"), ("test", "No"))
    }
    datasets.DatasetDict(splits).save_to_disk(workspace.directory / "saved")
    # This leaves a cache file next to the records.
    datasets.load_from_disk(workspace.directory / "saved").map(lambda _: {"messages": []})
    assert workspace.get_examples("saved", CHATML) == [CHAT_EXAMPLE] * 2
    assert workspace.get_examples("saved/test", CHATML) == [CHAT_EXAMPLE.replace("Yo", "No")] * 2


def test_token_records_use_their_labels(workspace):
    a, b, c, end = *b"abc", 256
    records = [
        {"input_ids": [a, end, b, c, end], "labels": [-100, -100, -100, c, end]},
        {"input_ids": [0, a, b], "labels": [0, a, b], "attention_mask": [0, 1, 1]},
        {"input_ids": [a, b, c], "completion_mask": [0, 0, 1]},
    ]
    expected = ["a$b[c$]", "a[b]", "ab[c]"]
    assert workspace.get_examples(workspace.write("a.jsonl", records)) == expected
    pq.write_table(pa.Table.from_pylist(records[:1]), workspace.directory / "a.parquet")
    assert workspace.get_examples("a.parquet") == expected[:1]
    path = workspace.write("long.jsonl", [{"input_ids": list(b"abcde")}])
    assert workspace.get_examples(path, "data.length=3") == ["a[bcd]", "d[e]"]
    path = workspace.write("shifted.jsonl", [{"input_ids": [a, b], "labels": [b, c]}])
    assert "not shifted" in workspace.get_error(path)


@pytest.mark.parametrize("header", [b"", struct.pack("<3i1012x", 20240520, 1, 6)], ids=len)
def test_a_nanogpt_directory_loads_its_training_tokens(workspace, header):
    workspace.write("tokens/train.bin", header + struct.pack("<6H", *b"ab", 256, *b"cde"))
    workspace.write("tokens/val.bin", struct.pack("<2H", *b"xy"))
    assert workspace.get_examples("tokens") == ["a[b$]", "c[de]"]


@pytest.mark.parametrize(
    "record",
    [
        {"text": "a<|endoftext|>b"},
        {"prompt": "a<|endoftext|>", "completion": "b"},
        {"messages": make_messages("a<|endoftext|>", "b")},
    ],
    ids=["text", "completion", "chat"],
)
def test_special_token_text_requires_parse_special_tokens(workspace, record):
    path = workspace.write("a.jsonl", [record])
    arguments = [CHATML] if "messages" in record else []
    assert "data.parse_special_tokens" in workspace.get_error(path, *arguments)
    for setting, expected in (("true", "⟪<|endoftext|>⟫"), ("false", "<|endoftext|>")):
        overrides = [f"data.train={path}", *arguments, f"data.parse_special_tokens={setting}"]
        shown = workspace.run("prepare", "recipe.yaml", *overrides, "--show", 1).stdout
        assert "a" + expected in shown.replace("⟦", "")


def test_bos_and_eos_in_the_text_are_not_duplicated(workspace):
    tokenizer = train_bpe_tokenizer("llama2")
    tokenizer.add_special_tokens(["</s>"])
    bos_token_id = tokenizer.token_to_id("<s>")
    tokenizer = type(tokenizer).from_str(tokenizer.to_str())
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", bos_token_id)]
    )
    workspace.write("tokenizer/tokenizer.json", tokenizer.to_str())
    workspace.write("tokenizer/tokenizer_config.json", '{"bos_token": "<s>", "eos_token": "</s>"}')
    workspace.write("config.json", json.dumps(CONFIG | {"vocab_size": tokenizer.get_vocab_size()}))
    for record in ({"text": "<s>a b</s>\n"}, {"prompt": "<s>a", "completion": " b</s>"}):
        path = workspace.write("a.jsonl", [record])
        arguments = [f"data.train={path}", "tokenizer=tokenizer", "data.parse_special_tokens=true"]
        completed = workspace.run("prepare", "recipe.yaml", *arguments, "--show", 1, "--json")
        sequence = json.loads(completed.stdout)
        expected = tokenizer.encode("<s>a b</s>", add_special_tokens=False).ids
        assert [*sequence["inputs"], sequence["targets"][-1]] == expected
