// Vector loads and stores, and the choice of a kernel's element type and vector size.
#pragma once

#include <algorithm>
#include <cstring>
#include <initializer_list>
#include <type_traits>

#include "tandem/core/integers.h"
#include "tandem/kernels/cuda/cuda_backend.h"
#include "tandem/kernels/cuda/simt.cuh"

namespace tandem::kernels::cuda {

// N values in registers.
template <int N>
struct Vector {
  float values[N] = {};

  __device__ float& operator[](int i) { return values[i]; }
  __device__ float operator[](int i) const { return values[i]; }
};

// N values as they are stored, moved by instructions of up to 16 bytes. A load stays in flight
// until it is unpacked.
template <typename T, int N>
struct alignas(std::min<size_t>(sizeof(T) * N, 16)) Packed {
  using Word = std::conditional_t<sizeof(T) * N == 2, uint16_t, uint32_t>;
  Word words[sizeof(T) * N / sizeof(Word)] = {};

  __device__ static Packed pack(const Vector<N>& x) {
    Packed packed;
    if constexpr (sizeof(T) == 4) {
      memcpy(packed.words, x.values, sizeof packed.words);
    } else {
#pragma unroll
      for (int i = 0; i < N; i += 2) packed.words[i / 2] = pack_pair(x[i], x[(i + 1) % N], T());
    }
    return packed;
  }

  __device__ Vector<N> unpack() const {
    T elements[N];
    memcpy(static_cast<void*>(elements), words, sizeof words);
    Vector<N> x;
#pragma unroll
    for (int i = 0; i < N; ++i) x[i] = static_cast<float>(elements[i]);
    return x;
  }
};

// Columns `first` to `first + N` of row-major arrays whose `width` is a multiple of N. Columns past
// the width, and those of a null array, read as 0 and are not written.
template <int N>
struct Columns {
  int64_t first, width;

  __device__ bool is_inside() const { return first < width; }

  template <typename T>
  __device__ Packed<T, N> load_packed(const T* array, int64_t row = 0) const {
    Packed<T, N> packed;
    if (array != nullptr && is_inside()) {
      packed = *reinterpret_cast<const Packed<T, N>*>(array + row * width + first);
    }
    return packed;
  }

  template <typename T>
  __device__ Vector<N> load(const T* array, int64_t row = 0) const {
    return load_packed(array, row).unpack();
  }

  template <typename T>
  __device__ void store(T* array, int64_t row, const Packed<T, N>& packed) const {
    if (array == nullptr || !is_inside()) return;
    *reinterpret_cast<Packed<T, N>*>(array + row * width + first) = packed;
  }

  template <typename T>
  __device__ void store(T* array, int64_t row, const Vector<N>& x) const {
    store(array, row, Packed<T, N>::pack(x));
  }

  __device__ void add_atomically(float* array, int64_t row, const Vector<N>& x) const {
    if (array == nullptr || !is_inside()) return;
    float* const target = array + row * width + first;
    if constexpr (N == 1) {
      atomicAdd(target, x[0]);
    } else {
#pragma unroll
      for (int i = 0; i < N; i += 4) add_four_atomically(target + i, x.values + i);
    }
  }

  __device__ void apply_dropout(const Dropout& dropout, int64_t token, Vector<N>& x) const {
    if (dropout.token_keys == nullptr) return;
    const uint32_t stream = dropout.get_token_stream(token);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      x[i] *= compute_stream_bits(stream, first + i) >= dropout.threshold ? dropout.scale : 0.0F;
    }
  }
};

// Calls `function` with a value of the C++ type for `type`.
template <typename Function>
void dispatch_type(Type type, const Function& function) {
  if (type == Type::kBFloat16) return function(BFloat16());
  if (type == Type::kFloat16) return function(Float16());
  function(float());
}

template <int N>
using Size = std::integral_constant<int, N>;

// Also passes a Size: N if it divides `width` and all `arrays` start on 16 bytes, and otherwise 1.
template <int N, typename Function>
void dispatch_vector(Type type, int64_t width, std::initializer_list<const void*> arrays,
                     const Function& function) {
  const bool aligned = width % N == 0 && std::ranges::all_of(arrays, [](const void* array) {
                         return reinterpret_cast<uintptr_t>(array) % 16 == 0;
                       });
  dispatch_type(type, [&](auto element) {
    aligned ? function(element, Size<N>()) : function(element, Size<1>());
  });
}

}  // namespace tandem::kernels::cuda
