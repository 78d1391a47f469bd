// Newton-Schulz iteration: X = (a I + b A + c A^2) X with A = X X', or the transposed formula for a
// tall X, so that A is the smaller Gram matrix. The ATen steps round once each, and so do not
// depend on the number of threads.
#include "tandem/ops/optimizer/update.h"
#include "tandem/ops/pointers.h"

namespace tandem::ops {
namespace {

constexpr int kIterationCount = 5;
constexpr double kA = 3.4445, kB = -4.7750, kC = 2.0315;
constexpr double kMinNorm = 1e-7;

// sums += x' x, in float32.
void add_gram(const Tensor& sums, const Tensor& x) {
  const kernels::Linear op{to_kernel_type(x), x.size(0), x.size(1), x.size(1)};
  kernels::Backend* fused = select_backend(x.device(), op);
  if (fused == nullptr) {
    sums.add_(x.t().mm(x));
    return;
  }
  fused->linear_weight_gradient(op, get_pointer(x), get_pointer(x), get_float_pointer(sums),
                                nullptr);
}

// a b, or a b' if `transposed`.
Tensor run_gemm(const Tensor& a, const Tensor& b, bool transposed) {
  const kernels::Linear op{to_kernel_type(a), a.size(0), b.size(1), b.size(0)};
  kernels::Backend* fused = select_backend(a.device(), op);
  if (fused == nullptr) return a.mm(transposed ? b.t() : b);
  Tensor out = a.new_empty({a.size(0), b.size(transposed ? 0 : 1)});
  if (transposed) {
    fused->linear(op, get_pointer(a), get_pointer(b), nullptr, get_pointer(out));
  } else {
    fused->linear_input_gradient(op, get_pointer(a), get_pointer(b), get_pointer(out));
  }
  return out;
}

}  // namespace

void orthogonalize(const Weights& weights, const Tensor& norm) {
  const auto type = weights.compute.scalar_type() == at::kBFloat16 ? at::kBFloat16 : at::kFloat;
  Tensor x = weights.gradient.div_(norm.clamp_min(kMinNorm)).to(type);
  const bool is_tall = x.size(0) > x.size(1);
  const int64_t gram_size = x.size(is_tall ? 1 : 0);
  const Tensor sums = weights.gradient.new_empty({gram_size, gram_size});
  for (int iteration = 0; iteration < kIterationCount; ++iteration) {
    if (is_tall) add_gram(sums.zero_(), x);
    const Tensor gram = is_tall ? sums.to(type, /*non_blocking=*/false, /*copy=*/true)
                                : run_gemm(x, x, /*transposed=*/true);
    sums.copy_(gram).mul_(kB / kC).diagonal().add_(kA / kC);
    add_gram(sums, gram);
    const Tensor polynomial = sums.mul_(kC).to(type);
    x = is_tall ? run_gemm(x, polynomial, /*transposed=*/false)
                : run_gemm(polynomial, x, /*transposed=*/false);
  }
  weights.gradient.copy_(x);
}

}  // namespace tandem::ops
