// The adapter of cuBLASLt.
#pragma once

#include <compare>

#include "tandem/kernels/backend.h"

namespace tandem::kernels::cuda::cublaslt {

// c[m, n] = alpha * op(a)[m, k] op(b)[k, n] + bias[m], in cuBLAS's column-major terms, in which
// each row-major array is its own transpose. Partial sums are float32.
struct Gemm {
  Type type, output_type;
  int64_t m, n, k;
  int64_t lda, ldb, ldc;
  bool transpose_a = false, transpose_b = false;
  bool accumulate = false;  // adds to c
  bool has_bias = false;
  bool tf32 = false;
  uint32_t alignment = 256;  // in bytes, of every array

  auto operator<=>(const Gemm&) const = default;
};

void run_gemm(const Gemm& gemm, float alpha, const void* a, const void* b, const void* bias,
              void* c, void* stream);

}  // namespace tandem::kernels::cuda::cublaslt
