// The test double of the cuBLASLt adapter.
#include "gpu/emulation/arrays.h"
#include "gpu/emulation/emulation.h"
#include "tandem/kernels/cuda/libraries/cublaslt.h"
#include "tandem/runtime/device.h"

namespace tandem::kernels::cuda::cublaslt {

void run_gemm(const Gemm& gemm, float alpha, const void* a, const void* b, const void* bias,
              void* c, void* /*stream*/) {
  TORCH_CHECK(gemm.m > 0 && gemm.n > 0 && gemm.k > 0, "cuBLASLt: a dimension is 0");
  TORCH_CHECK(gemm.output_type == gemm.type || gemm.output_type == Type::kFloat32,
              "cuBLASLt: no GEMM has these types");
  TORCH_CHECK(gemm.type != Type::kBFloat16 || get_properties().capability >= 80,
              "cuBLASLt: bf16 needs compute capability 8.0");
  emulation::enqueue([=] {
    const auto wrap_matrix = [&](const void* data, Type type, int64_t rows, int64_t columns,
                                 int64_t leading_dimension, bool transposed) {
      if (transposed) std::swap(rows, columns);
      TORCH_CHECK(leading_dimension >= rows, "cuBLASLt: a leading dimension is too small");
      const at::Tensor matrix =
          emulation::wrap_array(data, {rows, columns}, {1, leading_dimension},
                                runtime::to_scalar_type(type), gemm.alignment);
      return transposed ? matrix.t() : matrix;
    };
    const at::Tensor left = wrap_matrix(a, gemm.type, gemm.m, gemm.k, gemm.lda, gemm.transpose_a);
    const at::Tensor right = wrap_matrix(b, gemm.type, gemm.k, gemm.n, gemm.ldb, gemm.transpose_b);
    const at::Tensor out = wrap_matrix(c, gemm.output_type, gemm.m, gemm.n, gemm.ldc, false);
    const at::Tensor sums = right.t().to(at::kFloat).mm(left.t().to(at::kFloat)).t().mul_(alpha);
    // The bias has the type of the result.
    if (gemm.has_bias) sums.add_(wrap_matrix(bias, gemm.output_type, gemm.m, 1, gemm.m, false));
    if (gemm.accumulate) sums.add_(out);
    out.copy_(sums);
  });
}

}  // namespace tandem::kernels::cuda::cublaslt
