#include "tandem/ops/check/kernel_check.h"

#include <ATen/Context.h>
#include <ATen/ops/empty_like.h>
#include <fcntl.h>
#include <spdlog/spdlog.h>
#include <torch/version.h>

#include <chrono>
#include <cmath>
#include <map>
#include <set>
#include <sstream>

#include "tandem/core/error.h"
#include "tandem/core/strings.h"
#include "tandem/io/hash.h"
#include "tandem/io/remote.h"
#include "tandem/ops/check/kernel_cases.h"
#include "tandem/ops/dispatch.h"
#include "tandem/runtime/gpu.h"

namespace tandem::ops {
namespace {

// The signatures that have passed, a line each.
class PassedCheckCache {
 public:
  PassedCheckCache() {
    const auto build_time =
        std::filesystem::last_write_time("/proc/self/exe").time_since_epoch().count();
    const std::string key =
        std::format("{} {} {} {}", runtime::get_gpu().name, runtime::get_gpu().library_versions,
                    TORCH_VERSION, build_time);
    const io::Path path = io::get_cache_directory("kernel-checks") / io::Hash().add(key).to_hex();
    file_.emplace(path, O_WRONLY | O_CREAT | O_APPEND);
    std::istringstream lines(io::read_file(path));
    for (std::string line; std::getline(lines, line);) passed_.insert(line);
  }

  bool contains(const std::string& key) const { return passed_.contains(key + ";"); }
  // The terminator prevents a truncated line from matching another signature.
  void add(const std::string& key) { file_->write(key + ";\n"); }

 private:
  std::optional<io::File> file_;
  std::set<std::string> passed_;
};

double compute_max_error(const Tensors& actual, const Tensors& expected) {
  double max = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    const Tensor expected_values = expected[i].detach().to(at::kFloat);
    const auto norm = expected_values.norm().item<double>();
    const double error =
        actual[i].detach().sub(expected_values).norm().item<double>() / (norm == 0 ? 1 : norm);
    max = std::isnan(error) ? INFINITY : std::max(max, error);
  }
  return max;
}

// 2.5 times what rounding to the type allows.
double get_tolerance(const kernels::Op& op) {
  const kernels::Type type = std::visit([](const auto& any) { return any.type; }, op);
  if (type == kernels::Type::kBFloat16) return 3e-2;
  // Rounding can move an 8-bit moment to the next code.
  const auto* step = std::get_if<kernels::OptimizerStep>(&op);
  const bool is_coarse = type == kernels::Type::kFloat16 || at::globalContext().allowTF32CuBLAS() ||
                         (step != nullptr && step->quantized);
  return is_coarse ? 5e-3 : 5e-5;
}

struct CaseResults {
  Tensors outputs, gradients;
};

// Generates random gradients for the outputs if `output_gradients` is empty.
CaseResults run_case(const KernelCase& test, const TensorFunction& function,
                     Tensors& output_gradients) {
  const at::AutoGradMode mode(test.has_backward);
  Tensors leaves;
  for (const Tensor& input : test.inputs) {
    leaves.push_back(input.detach().requires_grad_(test.has_backward));
  }
  CaseResults results{function(leaves)};
  if (!test.has_backward) return results;
  for (size_t i = output_gradients.size(); i < results.outputs.size(); ++i) {
    const Tensor& output = results.outputs[i];
    output_gradients.push_back(output.dim() == 0 ? get_unit_gradient(output)
                                                 : at::empty_like(output).normal_());
  }
  backward(results.outputs, output_gradients);
  for (const Tensor& leaf : leaves) results.gradients.push_back(leaf.grad());
  return results;
}

}  // namespace

KernelErrors compare_with_reference(kernels::Backend& backend, c10::Device device,
                                    const kernels::Op& op) {
  KernelErrors errors{.tolerance = get_tolerance(op)};
  // A check may interrupt a model's forward pass.
  const IsolatedPass isolated;
  const int64_t host_inputs = runtime::host_input_count;
  try {
    const ForcedBackend forced(op, backend);
    const KernelCase test = make_kernel_case(device, op);
    Tensors output_gradients;
    const auto run = [&](const TensorFunction& function) {
      CaseResults results = run_case(test, function, output_gradients);
      for (const Parameter& parameter : *test.parameters) {
        results.gradients.push_back(parameter.gradient().clone());
        parameter.gradient().zero_();
      }
      return results;
    };
    const CaseResults actual = run(test.fused), expected = run(test.reference);
    errors.forward = compute_max_error(actual.outputs, expected.outputs);
    errors.backward = compute_max_error(actual.gradients, expected.gradients);
  } catch (const c10::OutOfMemoryError&) {
    throw;
  } catch (const c10::Error& error) {
    errors.failure = error.what_without_backtrace();
  } catch (const std::runtime_error& error) {
    errors.failure = error.what();
  }
  runtime::host_input_count = host_inputs;
  return errors;
}

bool passes_kernel_check(kernels::Backend& backend, const kernels::Op& op) {
  static std::map<std::string, bool> check_results;
  const std::string key = std::format("{}: {}", backend.name(), format_signature(op));
  if (const auto known = check_results.find(key); known != check_results.end())
    return known->second;

  // Without a writable cache, every run checks again.
  static std::optional<PassedCheckCache> cache = []() -> std::optional<PassedCheckCache> {
    try {
      return PassedCheckCache();
    } catch (const UserError&) {
      return std::nullopt;
    }
  }();
  if (cache && cache->contains(key)) return check_results[key] = true;

  const KernelErrors errors = compare_with_reference(backend, runtime::get_gpu().device, op);
  if (!errors.passed()) {
    spdlog::warn(
        "'{}' fails the kernel check, and the next implementation is used: {}", key,
        errors.failure.empty()
            ? std::format("relative error {:.2g} forward and {:.2g} backward, limit {:.2g}",
                          errors.forward, errors.backward, errors.tolerance)
            : errors.failure);
  } else if (cache) {
    cache->add(key);
  }
  return check_results[key] = errors.passed();
}

std::string measure_rate(kernels::Backend& backend, c10::Device device, const kernels::Op& op,
                         int64_t token_count) {
  using Clock = std::chrono::steady_clock;
  const ForcedBackend forced(op, backend);
  const KernelCase test = make_kernel_case(device, op, token_count);
  Tensors output_gradients;
  const auto time_runs = [&](int count) {
    const Clock::time_point start = Clock::now();
    for (int i = 0; i < count; ++i) run_case(test, test.fused, output_gradients);
    if (runtime::is_gpu(device)) runtime::get_gpu().synchronize();
    return std::chrono::duration<double>(Clock::now() - start).count() / count;
  };
  time_runs(1);
  constexpr double kMinSeconds = 0.02;
  const double seconds = time_runs(static_cast<int>(std::ceil(kMinSeconds / time_runs(1))));
  return test.flops > 0 ? std::format("{:.3g} TFLOP/s", test.flops / seconds / 1e12)
                        : std::format("{} GB/s", format_integer(test.bytes / seconds / 1e9));
}

}  // namespace tandem::ops
