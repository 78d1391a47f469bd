#pragma once

#include <ATen/ops/from_blob.h>
#include <sanitizer/asan_interface.h>

namespace tandem::emulation {

// Wraps an array that was passed to a library. It must be aligned and within one allocation.
inline at::Tensor wrap_array(const void* data, at::IntArrayRef shape, at::IntArrayRef strides,
                             c10::ScalarType type, uintptr_t alignment) {
  TORCH_CHECK(data != nullptr || shape[0] == 0, "a library array is null");
  TORCH_CHECK(reinterpret_cast<uintptr_t>(data) % alignment == 0, "a library array is misaligned");
  const at::Tensor array = at::from_blob(const_cast<void*>(data), shape, strides, at::dtype(type));
  TORCH_CHECK(__asan_region_is_poisoned(array.data_ptr(), array.storage().nbytes()) == nullptr,
              "a library array overruns its allocation");
  return array;
}

}  // namespace tandem::emulation
