"""Mutation tests: the emulated GPU's tests must fail for each bug planted in a CUDA kernel."""

import json
import os
import re
import shlex
import shutil
import subprocess

import pytest
from program import BIN, ENVIRONMENT, ROOT

pytestmark = pytest.mark.soak

WRONG_RESULT = r"\[  FAILED  \]"
# The file to patch, the file to compile, the old and new text, the test, and its expected output.
BUGS = {
    "missing barrier before a read": (
        "reduce.cuh",
        "norm.cu",
        "= value;\n  __syncthreads();",
        "= value;",
        "*Fused.AddNorm/*_Float",
        WRONG_RESULT,
    ),
    "missing barrier before an overwrite": (
        "attention.cu",
        "attention.cu",
        "  __syncthreads();  // the previous operands may still be in use\n#pragma",
        "#pragma",
        "*Fused.CrossAttention/*_Float",
        WRONG_RESULT,
    ),
    "barrier that only some threads reach": (
        "cross_entropy.cu",
        "cross_entropy.cu",
        "found = size - 1;\n  __syncthreads();",
        "found = size - 1, __syncthreads();",
        "*Fused.CrossEntropyWithShardedVocabulary/*_Float",
        "only some lanes",
    ),
    "wrong stride": (
        "cudnn_attention.cu",
        "cudnn_attention.cu",
        "[slot] * op.k.stride",
        "[slot] * op.q.stride",
        "*Fused.GroupedAttention/*_BFloat16",
        WRONG_RESULT,
    ),
    "wrong leading dimension": (
        "cuda_backend.cpp",
        "cuda_backend.cpp",
        ".ldb = op.get_input_stride()",
        ".ldb = op.in_features",
        "*Fused.ProjectionsWithAdapters/*_Float",
        WRONG_RESULT,
    ),
    "misaligned vector load": (
        "vector.cuh",
        "activation.cu",
        "(array) % 16 == 0",
        "(array) % 2 == 0",
        "*Fused.ActivateWithUnalignedInput/*_Float",
        "misaligned address",
    ),
    "32-bit index": (
        "embedding.cu",
        "embedding.cu",
        "columns.store(out, token, x)",
        "columns.store(out + uint32_t(token * op.width), 0, x)",
        "PastTwoToThe31.Embedding",
        WRONG_RESULT,
    ),
    "unwritten tail": (
        "activation.cu",
        "activation.cu",
        "ceil_div(op.width, kWarpSize * N)",
        "std::max(1L, op.width / (kWarpSize * N))",
        "*Fused.Activate/*_Float",
        WRONG_RESULT,
    ),
    "write past the end": (
        "flat.cuh",
        "optimizer.cu",
        "array != nullptr && get_index(i) < size",
        "array != nullptr && get_index(i) <= size",
        "*Fused.AdamWAndSumSquares/*_Float",
        "heap-buffer-overflow",
    ),
    "accumulator that is not zeroed": (
        "optimizer.cu",
        "optimizer.cu",
        "  fill_zero(sum, sizeof *sum, get_host().get_stream());\n",
        "",
        "*Fused.AdamWAndSumSquares/*_Float",
        WRONG_RESULT,
    ),
    "shared memory read before it is written": (
        "cross_entropy.cu",
        "cross_entropy.cu",
        "    Columns<N>{first, cached_count}.store(cache, 0, packed);\n",
        "",
        "*Fused.CrossEntropyWithShardedVocabulary/*_Float",
        WRONG_RESULT,
    ),
    "loss scale captured by value in a graph": (
        "cross_entropy.cu",
        "cross_entropy.cu",
        "cross_entropy(const CrossEntropy& op) {",
        "cross_entropy(const CrossEntropy& input) { CrossEntropy op = input;"
        "op.gradient_scale = op.get_gradient_scale(); op.gradient_factor = nullptr;",
        "*Training.GraphReplayMatchesEagerGradients/*_Float",
        WRONG_RESULT,
    ),
    "dropout seed captured by value in a graph": (
        "cudnn_attention.cu",
        "cudnn_attention.cu",
        "arrays_[kDropoutSeed] = sequences.dropout_seed;",
        "arrays_[kDropoutSeed] = new int64_t(op.dropout.get_token_stream(0));",
        "*Training.GraphReplayUsesCurrentBatchDropoutMasks/*_Half",
        WRONG_RESULT,
    ),
}


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_detected(bug, tmp_path):
    patched_file, compiled_file, old, new, test_filter, expected = BUGS[bug]
    sources = shutil.copytree(ROOT / "src/tandem/kernels/cuda", tmp_path / "tandem/kernels/cuda")
    (sources / "simt.cuh").unlink()
    text = (sources / patched_file).read_text()
    assert text.count(old) == 1
    (sources / patched_file).write_text(text.replace(old, new))

    entries = json.loads((BIN.parent / "compile_commands.json").read_text())
    [command] = [
        entry["command"] for entry in entries if entry["file"].endswith(f"cuda/{compiled_file}")
    ]
    compiler, *flags = shlex.split(command.split(" -o ")[0])
    library = tmp_path / "planted.so"
    subprocess.run(
        [
            compiler,
            f"-I{tmp_path}",
            *flags,
            "-w",
            "-shared",
            sources / compiled_file,
            "-o",
            library,
        ],
        check=True,
    )

    def run_test(**environment):
        environment |= {
            "TANDEM_CACHE": str(tmp_path / str(len(environment))),
            "OMP_NUM_THREADS": "1",
        }
        command = [BIN / "test_emulated_gpu", f"--gtest_filter={test_filter}"]
        return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)

    assert "[  PASSED  ] 1 test" in run_test().stdout
    completed = run_test(LD_PRELOAD=f"{ENVIRONMENT / 'lib/libasan.so'} {library}")
    assert completed.returncode != 0 and re.search(expected, completed.stdout + completed.stderr)
