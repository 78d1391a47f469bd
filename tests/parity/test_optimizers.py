"""Each optimizer matches its reference implementation for 50 steps on the same gradients."""

import math

import pytest
import torch
import torch_optimizer
from program import run_program
from runs import DEVICE, compute_relative_error
from safetensors.torch import load_file, save_file
from transformers.optimization import Adafactor

STEP_COUNT, DECAY = 50, 0.1
SMALL = {
    "wide": (19, 53),
    "tall": (67, 21),
    "table": (37, 18),
    "joined": (3 * 17, 17),
    "joined_bias": (3 * 17,),
    "norm_weight": (35,),
    "zeros": (1,),
}
# Large enough for 8-bit moments and multithreading, and not a multiple of the block size.
LARGE = {"wide": (131, 523), "joined": (3 * 521, 127), "table": (521, 127), "tall": (67, 21)}
# On a CPU, fp16 runs the ATen reference implementation, and the others run the fused kernels.
FUSED_AND_REFERENCE = pytest.mark.parametrize("precision", ["fp32", "fp16"])


class OptimizerProblem:
    def __init__(self, directory, shapes, step_count=STEP_COUNT):
        torch.manual_seed(0)
        self.directory, self.step_count = directory, step_count
        self.initial_weights = {name: 0.3 * torch.randn(shape) for name, shape in shapes.items()}
        self.gradients = {}
        for name, shape in shapes.items():
            # A constant term plus noise, with scales that differ by step and by row.
            row_scales = torch.randn(shape[0], *[1] * (len(shape) - 1)).exp()
            step_scales = torch.randn(step_count, *[1] * len(shape)).exp()
            noisy = torch.randn(shape) + torch.randn(step_count, *shape)
            self.gradients[name] = 0.01 * row_scales * step_scales * noisy
        if "zeros" in shapes:
            self.initial_weights["zeros"].zero_()
            self.gradients["table"][:, 5] = 0
        self.save()

    def save(self):
        gradients = {f"{name}.gradients": value for name, value in self.gradients.items()}
        save_file(self.initial_weights | gradients, self.directory / "in.safetensors")

    def run_tandem(self, precision="fp32", threads=1, **options):
        files = [self.directory / "in.safetensors", self.directory / "out.safetensors"]
        settings = [f"optimizer.{k}={v}" for k, v in {"weight_decay": DECAY, **options}.items()]
        completed = run_program(
            *files, DEVICE, precision, threads, *settings, program="probe_optimizer"
        )
        out = {name: tensor.clone() for name, tensor in load_file(files[1]).items()}
        assert int(completed.stdout) == sum(t.nbytes for name, t in out.items() if "/" in name)
        for name in self.initial_weights:
            assert out[f"{name}.compute"].equal(out[name].to(out[f"{name}.compute"].dtype))
        return out

    def run_reference(self, make_optimizer, clip_value=None):
        """`make_optimizer(name, tensors, decay)` returns the optimizer of one parameter's parts."""
        final_weights = {}
        for name, initial in self.initial_weights.items():
            count = 3 if name.startswith("joined") else 1
            parts = [part.clone() for part in initial.chunk(count)]
            optimizer = make_optimizer(name, parts, DECAY if initial.ndim > 1 else 0)
            for gradient in self.gradients[name]:
                for part, part_gradient in zip(parts, gradient.chunk(count), strict=True):
                    part.grad = part_gradient.clone()
                if clip_value:
                    torch.nn.utils.clip_grad_value_(parts, clip_value)
                optimizer.step()
            final_weights[name] = torch.cat(parts)
        return final_weights

    def assert_deltas_close(self, actual, expected, tolerance):
        for name, initial in self.initial_weights.items():
            assert (
                compute_relative_error(actual[name] - initial, expected[name] - initial) < tolerance
            ), name


@pytest.fixture(scope="module", autouse=True)
def single_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="module")
def small_problem(tmp_path_factory):
    return OptimizerProblem(tmp_path_factory.mktemp("small"), SMALL)


@pytest.fixture(scope="module")
def large_problem(tmp_path_factory):
    return OptimizerProblem(tmp_path_factory.mktemp("large"), LARGE)


@FUSED_AND_REFERENCE
@pytest.mark.parametrize(
    "options",
    [
        {"lr": 1e-3},
        {"lr": 1e-2, "scale_parameter": True},
        {"relative_step": True},
        {"relative_step": True, "scale_parameter": True},
        {"relative_step": True, "warmup_init": True},
    ],
    ids="+".join,
)
def test_adafactor(small_problem, precision, options):
    defaults = {"scale_parameter": False, "relative_step": False}
    expected = small_problem.run_reference(
        lambda _, w, decay: Adafactor(w, weight_decay=decay, **defaults | options)
    )
    # Updates of 1e-6 are near the resolution of float32 weights.
    tolerance = 1e-3 if "warmup_init" in options else 2e-5
    small_problem.assert_deltas_close(
        small_problem.run_tandem(precision, name="adafactor", **options), expected, tolerance
    )


@FUSED_AND_REFERENCE
@pytest.mark.parametrize(("clamp", "debias"), [(10000, True), (2, False)])
def test_lamb(small_problem, precision, clamp, debias):
    expected = small_problem.run_reference(
        lambda _, w, decay: torch_optimizer.Lamb(
            w, 5e-3, (0.9, 0.96), weight_decay=decay, clamp_value=clamp, debias=debias
        )
    )
    actual = small_problem.run_tandem(
        precision, name="lamb", lr=5e-3, beta2=0.96, clamp=clamp, debias=debias
    )
    small_problem.assert_deltas_close(actual, expected, 2e-5)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize(("scaling", "lr"), [("original", 0.02), ("match_rms_adamw", 1e-3)])
def test_muon(small_problem, precision, scaling, lr):
    def make_optimizer(name, weights, decay):
        if name == "table" or weights[0].ndim == 1:
            return torch.optim.AdamW(weights, 2e-3, weight_decay=decay)
        return torch.optim.Muon(weights, lr, weight_decay=decay, adjust_lr_fn=scaling)

    actual = small_problem.run_tandem(
        precision, name="muon", lr=lr, lr_scaling=scaling, adamw_lr=2e-3
    )
    # torch's Newton-Schulz steps are in bfloat16.
    small_problem.assert_deltas_close(actual, small_problem.run_reference(make_optimizer), 0.03)


def test_muon_in_float32_matches_its_formula(small_problem):
    actual = small_problem.run_tandem(name="muon", lr=0.02, lr_scaling="original", momentum=0.9)
    for name in ("wide", "tall"):
        weights, mean = small_problem.initial_weights[name].double(), 0
        for gradient in small_problem.gradients[name].double():
            mean = 0.9 * mean + 0.1 * gradient
            direction = 0.1 * gradient + 0.9 * mean
            left, values, right = torch.linalg.svd(direction / direction.norm(), False)
            for _ in range(5):
                values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
            scale = math.sqrt(max(1, weights.shape[0] / weights.shape[1]))
            weights = weights * (1 - 0.02 * DECAY) - 0.02 * scale * (left * values) @ right
        assert (
            compute_relative_error(
                actual[name] - small_problem.initial_weights[name],
                weights - small_problem.initial_weights[name],
            )
            < 2e-5
        )


def test_clipping_by_value(small_problem):
    expected = small_problem.run_reference(
        lambda _, w, decay: torch.optim.AdamW(w, 1e-3, weight_decay=decay), 0.01
    )
    small_problem.assert_deltas_close(
        small_problem.run_tandem(lr=1e-3, clip_value=0.01), expected, 1e-4
    )


def make_codebook(signed):
    sizes = []
    for decade in range(7):
        edges = torch.linspace(0.1, 1, 2 ** (decade + (not signed)) + 1, dtype=torch.float64)
        sizes += ((edges[1:] + edges[:-1]) / 2 * 10 ** (decade - 6)).tolist()
    # A second moment is never rounded to 0.
    return torch.tensor(sorted([*sizes, 1.0, *([0.0, *(-size for size in sizes)] * signed)]))


CODEBOOKS = {"exp_avg": make_codebook(True), "exp_avg_sq": make_codebook(False)}


def round_to_8_bits(moment, codebook):
    for block in moment.view(-1).split(4096):
        scale = block.abs().max()
        normalized = block / scale
        above = torch.searchsorted(codebook, normalized).clamp(1, len(codebook) - 1)
        low, high = codebook[above - 1], codebook[above]
        block.copy_(torch.where(normalized - low <= high - normalized, low, high) * scale)


def add_moment_quantization(name, optimizer):
    """Quantizes the moments after each step, which uses them unquantized."""

    def quantize_moments(optimizer, *_):
        for weights, state in optimizer.state.items():
            if weights.numel() >= 65536 and name != "table":
                for key, codebook in CODEBOOKS.items():
                    round_to_8_bits(state[key], codebook)

    optimizer.register_step_post_hook(quantize_moments)
    return optimizer


@pytest.mark.parametrize(
    ("name", "optimizer_class", "options"),
    [
        ("adamw", torch.optim.AdamW, {}),
        ("lamb", torch_optimizer.Lamb, {"clamp_value": 10000, "debias": True}),
    ],
)
def test_8_bit_moments(large_problem, name, optimizer_class, options):
    expected = large_problem.run_reference(
        lambda name, w, decay: add_moment_quantization(
            name, optimizer_class(w, 1e-3, weight_decay=decay, **options)
        )
    )
    for precision in ("fp32", "fp16"):
        actual = large_problem.run_tandem(precision, name=name, lr=1e-3, bits=8)
        # A value midway between two codes may round to either.
        large_problem.assert_deltas_close(actual, expected, 1e-3)
    quantized_names = {
        key.split("/")[0] for key, tensor in actual.items() if tensor.dtype == torch.uint8
    }
    assert quantized_names == {"wide", "joined"}
    assert actual["joined/second_moment_scales"].shape == (3, 17)


@FUSED_AND_REFERENCE
def test_each_value_rounds_to_its_nearest_code(tmp_path, precision):
    problem = OptimizerProblem(tmp_path, {"wide": LARGE["wide"]}, step_count=1)
    gradient = problem.gradients["wide"].view(-1)
    gradient.copy_(10 ** (-8 * torch.rand(len(gradient))) * gradient.sign())
    gradient[:4096] = 0
    problem.save()
    actual = problem.run_tandem(precision, beta1=0, beta2=0, bits=8)
    assert actual["wide"].isfinite().all()
    for key, unquantized, codebook in [
        ("first", gradient, CODEBOOKS["exp_avg"]),
        ("second", gradient**2, torch.cat([torch.zeros(1), CODEBOOKS["exp_avg_sq"]])),
    ]:
        indices = actual[f"wide/{key}_moment"].view(-1).long()
        assert len(indices.unique()) > 250
        scales = (
            actual[f"wide/{key}_moment_scales"].view(-1).repeat_interleave(4096)[: len(unquantized)]
        )
        expected = unquantized.clone()
        round_to_8_bits(expected[4096:], codebook[codebook != 0] if key == "second" else codebook)
        assert (codebook[indices] * scales != expected).sum() <= 2


def test_8_bit_muon_is_close_to_32_bit_muon(tmp_path):
    problem = OptimizerProblem(tmp_path, {"wide": LARGE["wide"]}, step_count=10)
    full = problem.run_tandem(name="muon", lr=1e-3)
    fused, reference = (
        problem.run_tandem(precision, name="muon", lr=1e-3, bits=8)
        for precision in ("fp32", "fp16")
    )
    assert fused["wide/first_moment"].dtype == torch.uint8
    problem.assert_deltas_close(fused, full, 0.05)
    problem.assert_deltas_close(fused, reference, 1e-3)


@pytest.mark.parametrize("name", ["adamw", "adafactor", "lamb", "muon"])
def test_weight_decay_skips_norm_weights_and_biases(tmp_path, name):
    problem = OptimizerProblem(tmp_path, SMALL, step_count=2)
    for gradient in problem.gradients.values():
        gradient.zero_()
    problem.save()
    actual = problem.run_tandem(name=name, lr=0.1)
    for key, initial in problem.initial_weights.items():
        assert (
            actual[key].equal(initial) if initial.ndim == 1 else actual[key].norm() < initial.norm()
        ), key


@pytest.mark.skipif(DEVICE != "cpu", reason="about the CPU's threads")
@pytest.mark.parametrize(
    ("name", "bits"), [("adamw", 8), ("adafactor", 32), ("lamb", 32), ("muon", 32)]
)
def test_results_are_bitwise_independent_of_the_thread_count(tmp_path, name, bits):
    problem = OptimizerProblem(tmp_path, LARGE | {"square": (389, 401)}, step_count=2)
    one_thread, three_threads = (
        problem.run_tandem("bf16", threads, name=name, bits=bits) for threads in (1, 3)
    )
    assert [key for key in one_thread if not one_thread[key].equal(three_threads[key])] == []
