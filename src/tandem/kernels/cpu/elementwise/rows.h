// Row-wise matrix operations, on the calling thread.
#pragma once

#include <cstdint>

#include "tandem/kernels/cpu/gemm/matrix.h"

namespace tandem::kernels::cpu {

// Copies, rounding to the type of `to`.
void convert(const Matrix& from, const Matrix& to, int64_t row_count, int64_t column_count);

void set_zero(const Matrix& matrix, int64_t row_count, int64_t column_count);

// sums[column_count] += the sum of the rows.
void add_rows(const Matrix& matrix, int64_t row_count, int64_t column_count, float* sums);

// out = a b' + bias without packing, reading each row of `b` from memory once. This is faster if
// `a` has few rows. The matrices have one type; the bias [n] is optional.
void dot_rows(const Matrix& a, const Matrix& b, const GemmShape& shape, const float* bias,
              const Matrix& out);

}  // namespace tandem::kernels::cpu
