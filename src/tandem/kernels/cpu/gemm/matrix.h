#pragma once

#include <cstddef>
#include <cstdint>

#include "tandem/kernels/backend.h"

namespace tandem::kernels::cpu {

constexpr int64_t kCacheLineBytes = 64;

// Prefetches into the L2 cache. Any address is safe.
inline void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }

constexpr int64_t get_element_size(Type type) { return type == Type::kFloat32 ? 4 : 2; }

// A non-owning view of row-major values, without extents. Inputs and outputs share this type, so it
// does not track constness.
struct Matrix {
  Matrix() = default;
  Matrix(Type type, const void* data, int64_t stride)
      : type(type), data(static_cast<std::byte*>(const_cast<void*>(data))), stride(stride) {}

  // An empty matrix stays empty.
  Matrix at(int64_t row, int64_t column = 0) const {
    return {type, data != nullptr ? data + (row * stride + column) * get_element_size(type) : data,
            stride};
  }

  template <class T>
  T* row(int64_t index) const {
    return reinterpret_cast<T*>(data) + index * stride;
  }

  int64_t row_bytes() const { return stride * get_element_size(type); }

  Type type = Type::kFloat32;
  std::byte* data = nullptr;
  int64_t stride = 0;
};

// An operand of the GEMM c[i, j] = the sum over k of a[i, k] * b[j, k], where `mn_index` is `i` or
// `j`. The matrix is [M or N, K], or [K, M or N] if `transposed`.
struct GemmOperand {
  GemmOperand at(int64_t mn_index, int64_t k) const {
    return {transposed ? matrix.at(k, mn_index) : matrix.at(mn_index, k), transposed};
  }

  Matrix matrix;
  bool transposed = false;
};

// The output is [m, n], and `k` is the reduction dimension.
struct GemmShape {
  int64_t m, n, k;
};

}  // namespace tandem::kernels::cpu
