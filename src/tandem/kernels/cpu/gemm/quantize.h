// Quantizes blocks of bfloat16 GEMM operands to int8, which some CPUs multiply twice as fast.
//
// In a block, each left row and each right column has one scale: its maximum magnitude / 127. The
// instruction requires one unsigned operand, so the left one has a zero point of 128, which the
// initial sums cancel. A row or column with a non-finite value gets a non-finite scale.
#pragma once

#include <cstdint>

#include "tandem/kernels/cpu/gemm/tile.h"

namespace tandem::kernels::cpu {

enum class Rounding {
  kNearest,
  // Rounds up or down by a hash of the value and its index, so that it is unbiased. A gradient has
  // many small values next to a large one, and their sum would otherwise be lost.
  kStochastic
};

class QuantizedOperands {
 public:
  // Allocates for all rows of a task, and for one block of N and K at a time.
  QuantizedOperands(Scratch& scratch, const GemmShape& max_shape);

  // Quantizes the block's rows of `from`, starting at `row`, into the same rows of `left`.
  void quantize_left(const Matrix& from, int64_t row, const GemmShape& block,
                     Rounding rounding) const;
  // Quantizes in place, rounding to nearest.
  void quantize_right(const Panels& panels, const GemmShape& block) const;

  Scales get_scales(int64_t row) const {
    return {left_scales_ + row, right_scales_, initial_sums_};
  }

  Matrix left;  // in 32-bit words

 private:
  float *left_scales_, *right_scales_;
  int32_t* initial_sums_;
};

}  // namespace tandem::kernels::cpu
