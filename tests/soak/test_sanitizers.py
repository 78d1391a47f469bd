"""The parsers under libFuzzer with ASan and UBSan, and the threads under TSan."""

import io
import json
import os
import re
import subprocess
import sys

import pytest
import safetensors.torch
import torch
from program import BIN, ENVIRONMENT, ROOT, SOAK, run_program
from runs import make_sentences

pytestmark = pytest.mark.soak

SECONDS = os.environ.get("TANDEM_FUZZ_SECONDS", "60")
FILE_SEPARATOR = b"\xff\xfe\xfd"


def build_sanitized(name, flags, *targets):
    directory = BIN.parents[1] / name
    flags += " -O1 -gline-tables-only -DHWY_COMPILE_ONLY_STATIC -D_GLIBCXX_ASSERTIONS"
    for command in (
        [
            *("-S", ROOT, "-B", directory, "-G", "Ninja", "-DCMAKE_BUILD_TYPE=None"),
            f"-DCMAKE_CXX_COMPILER={SOAK / 'bin/clang++'}",
            f"-DCMAKE_CXX_FLAGS={flags} -isystem {ENVIRONMENT / 'include'}",
            f"-DCMAKE_PREFIX_PATH={ENVIRONMENT}",
        ],
        ["--build", directory, "-j", str(os.cpu_count()), "--target", *targets],
    ):
        subprocess.run([ENVIRONMENT / "bin/cmake", *command], check=True)
    return directory


@pytest.fixture(scope="module")
def fuzzer():
    flags = "-fsanitize=fuzzer-no-link,address,undefined -fno-sanitize-recover=all"
    return build_sanitized("asan", flags, "fuzz") / "bin/fuzz"


def make_pickles(tensors):
    for zipped in (True, False):
        for protocol in (2, 4):
            file = io.BytesIO()
            torch.save(
                tensors, file, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped
            )
            yield file.getvalue()


def make_tfrecords(directory):
    import tfrecord

    record = {"text": ([1, 300, 70000], "int"), "other": (b"x", "byte")}
    writer = tfrecord.TFRecordWriter(str(directory / "ids"))
    writer.write(record)
    writer.close()
    return [(directory / "ids").read_bytes(), writer.serialize_tf_example(record)]


def make_token_stores(training_run):
    for count in range(1, 5):
        training_run.corpus.write_text('{"text": "abc"}\n' * count)
        run_program(
            "prepare",
            training_run.recipe,
            "data.holdout=0",
            env={"TANDEM_CACHE": str(training_run.directory)},
        )
    return [file.read_bytes() for file in training_run.directory.glob("tokens/*.tokens")]


def make_tokenizer_files():
    import sentencepiece
    from tokenizers import ByteLevelBPETokenizer, SentencePieceUnigramTokenizer, normalizers

    def join_files(*numbered):
        return FILE_SEPARATOR.join(
            bytes([number]) + (text if isinstance(text, bytes) else text.encode())
            for number, text in numbered
        )

    special = ["<unk>", "</s>", "<|endoftext|>"]
    settings = {"eos_token": "</s>", "additional_special_tokens": ["<a>"], "extra_ids": 2}
    bpe, unigram = ByteLevelBPETokenizer(), SentencePieceUnigramTokenizer()
    bpe.train_from_iterator(make_sentences(20), 270, special_tokens=special)
    unigram.train_from_iterator(make_sentences(20), 40, special_tokens=special, unk_token="<unk>")
    model = json.loads(bpe.to_str())["model"]
    yield join_files((0, bpe.to_str()), (1, json.dumps(settings)))
    merges = "\n".join(map(" ".join, model["merges"]))
    yield join_files((2, json.dumps(model["vocab"])), (3, merges), (4, '{"<b>": 270}'))
    # A trie that replaces `e` by `x`.
    trie = [0] * 256
    trie[ord("e")], trie[ord("e") ^ 1] = 1 << 10 | 0x100 | ord("e"), 1 << 31
    rules = b"".join(unit.to_bytes(4, "little") for unit in [1024, *trie]) + b"x\0"
    for normalizer in (normalizers.NFKC(), normalizers.Precompiled(rules)):
        unigram.normalizer = normalizer
        yield join_files((0, unigram.to_str()), (1, json.dumps(settings)))
    for kind, name in (("unigram", "T5"), ("unigram", "Albert"), ("bpe", "Llama"), ("bpe", "")):
        file = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(make_sentences(50)),
            model_writer=file,
            model_type=kind,
            vocab_size=290 if name == "Llama" else 30,
            byte_fallback=name == "Llama",
            normalization_rule_name="identity",
            minloglevel=2,
        )
        tokenizer_config = settings | {"tokenizer_class": name + "Tokenizer"} if name else {}
        yield join_files((5, file.getvalue()), (1, json.dumps(tokenizer_config)))


def make_seeds(target, training_run):
    tensor = torch.arange(6.0).view(2, 3)
    return {
        "safetensors": lambda: [safetensors.torch.save({"a": tensor, "b": tensor.bfloat16()})],
        "pickle": lambda: make_pickles({"a": tensor.t(), "b": torch.nn.Parameter(tensor[1])}),
        "tfrecord": lambda: make_tfrecords(training_run.directory),
        "token_store": lambda: make_token_stores(training_run),
        "tokenizer": make_tokenizer_files,
        "message": lambda: [bytes([kind]) + bytes(200) for kind in range(10)],
        "swarm_member": lambda: [
            bytes([peer, kind, 0, 99, 9, 1]) for peer in range(3) for kind in range(10)
        ],
    }[target]()


@pytest.mark.parametrize(
    "target",
    ["safetensors", "pickle", "tfrecord", "token_store", "tokenizer", "message", "swarm_member"],
)
def test_fuzzing_finds_no_fault(target, fuzzer, training_run):
    """The corpus stays in the build directory, and the next run starts from it."""
    corpus = fuzzer.parents[1] / "corpus" / target
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(make_seeds(target, training_run)):
        (corpus / f"seed-{number}").write_bytes(seed)
    command = [fuzzer, corpus, f"-max_total_time={SECONDS}", f"-artifact_prefix={corpus}-"]
    # LibTorch's zip reader leaks when it rejects a file.
    (training_run.directory / "leaks").write_text("leak:mz_zip_reader_\n")
    env = {"FUZZ": target, "LSAN_OPTIONS": f"suppressions={training_run.directory / 'leaks'}"}
    completed = subprocess.run(
        [*command, "-timeout=60", "-rss_limit_mb=4096"],
        cwd=training_run.directory,
        # Libraries that were built without ASan hide what they do to a container.
        env=os.environ | env | {"ASAN_OPTIONS": "detect_container_overflow=0"},
        capture_output=True,
        errors="replace",
    )
    assert completed.returncode == 0, completed.stderr[-6000:]
    print(target, re.search(r"#\d+\s+DONE\s+cov: \d+", completed.stderr)[0])


THREADED_TESTS = [
    "integration/resume/test_resume.py::test_rotation_keeps_the_last_the_milestones_and_the_best",
    "integration/resume/test_resume.py::test_a_signal_saves_the_last_step[2]",
    "integration/training/test_schedules.py::test_a_mixture_of_remote_shards_resumes_without_the_earlier_ones",
    "integration/training/test_logging.py::test_a_loggers_failure_never_stops_training",
    "integration/distributed/test_distributed.py::test_rotation_on_two_ranks_keeps_the_newest_and_the_best",
    "integration/swarm/test_swarm.py::test_three_peers_without_compression_match_one_process",
]


def test_threads_have_no_race(tmp_path):
    directory = build_sanitized("tsan", "-fsanitize=thread", "tandem", "test_io", "test_data")
    # TSan cannot see how Zenoh passes a new callback to its threads. The calls are still checked.
    suppressions = (
        f"race:^tandem::swarm::Session::{name}(\n" for name in ("subscribe", "subscribe_liveliness")
    )
    (tmp_path / "suppressions").write_text("".join(suppressions))
    options = f"ignore_noninstrumented_modules=1 suppressions={tmp_path}/suppressions"
    env = os.environ | {
        "PMIX_MCA_gds": "hash",  # the default needs addresses that TSan reserves
        "TANDEM_BIN": str(directory / "bin"),
        "TSAN_OPTIONS": f"{options} log_path={tmp_path}/race",
        # Archer reports OpenMP's synchronization to TSan.
        "OMP_TOOL_LIBRARIES": str(ENVIRONMENT / "lib/libarcher.so.bak"),
        "OMP_WAIT_POLICY": "passive",
    }
    # That test starts threads after a fork, which TSan does not support.
    gtest_flags = ["--gtest_brief=1", "--gtest_filter=-Cache.PartialStoreOfKilledProcessIsIgnored"]
    commands = [[directory / "bin" / name, *gtest_flags] for name in ("test_io", "test_data")]
    commands.append(
        [sys.executable, "-m", "pytest", f"--basetemp={tmp_path}/tests", *THREADED_TESTS]
    )
    results = [subprocess.run(command, env=env, cwd=ROOT / "tests") for command in commands]
    assert not "".join(file.read_text() for file in tmp_path.glob("race*"))
    assert [completed.returncode for completed in results] == [0] * len(commands)
