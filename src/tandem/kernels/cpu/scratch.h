#pragma once

#include <cstddef>
#include <cstdint>

#include "tandem/kernels/cpu/gemm/matrix.h"

namespace tandem::kernels::cpu {

// A frame of the calling thread's stack allocator, whose memory is in huge pages and is reused by
// the next kernel. Allocations are aligned to a cache line, uninitialized, and valid for the
// frame's lifetime. Only the thread's newest frame may allocate.
class Scratch {
 public:
  Scratch();
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  template <class T>
  T* allocate(int64_t count) {
    return static_cast<T*>(allocate_bytes(count * sizeof(T)));
  }

  // Each row starts on a cache line.
  Matrix allocate_matrix(Type type, int64_t row_count, int64_t column_count);

 private:
  void* allocate_bytes(int64_t bytes);

  size_t chunk_;
  int64_t used_;
};

}  // namespace tandem::kernels::cpu
