// Multithreaded GEMM.
#pragma once

#include <optional>

#include "tandem/kernels/cpu/gemm/matrix.h"
#include "tandem/kernels/cpu/gemm/quantize.h"

namespace tandem::kernels::cpu {

// out = a b' + bias, or with `accumulate` (for a float32 `out`) out += a b'. No size is zero.
struct Gemm {
  GemmOperand a, b;
  GemmShape shape;
  Matrix out;
  const float* bias = nullptr;  // [columns]; optional
  bool accumulate = false;
  std::optional<Rounding>
      int8_rounding;  // for `a`; if set, bfloat16 operands are quantized to int8
};

// Uses the microkernels of tile.h. The result does not depend on the number of threads.
void run_gemm_tiled(const Gemm& gemm);

// Uses oneDNN, which supports matrix units (AMX) that the microkernels do not.
void run_gemm_onednn(const Gemm& gemm);

// Whether this CPU has a matrix unit for `type`.
bool has_matrix_unit(Type type);

}  // namespace tandem::kernels::cpu
