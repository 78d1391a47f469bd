#include <algorithm>

#include "tandem/kernels/cpu/cpu_backend.h"
#include "tandem/kernels/cpu/threads.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "tandem/kernels/cpu/elementwise/rope.cpp"
#include <hwy/foreach_target.h>

#include "tandem/kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tandem::kernels::cpu::HWY_NAMESPACE {
namespace {

template <class T>
HWY_INLINE void rotate_head(const Rope& op, float sign, const float* cos, const T* x, T* out) {
  const float* sin = cos + op.rotary_dim;
  const auto rotate_vector = [&](auto slice, int64_t first, Floats value, Floats partner) HWY_ATTR {
    const Floats sin_term = partner * slice.load(sin + first) * splat(sign);
    slice.store(hn::MulAdd(value, slice.load(cos + first), sin_term), out + first);
  };
  const int64_t half = op.rotary_dim / 2;
  for_each_vector(op.is_neox_style ? half : op.rotary_dim, [&](auto slice) HWY_ATTR {
    const Floats value = slice.load(x);
    if (!op.is_neox_style) return rotate_vector(slice, 0, value, hn::Reverse2(kFloats, value));
    const Floats partner = slice.load(x + half);
    rotate_vector(slice, 0, value, partner);
    rotate_vector(slice, half, partner, value);
  });
}

HWY_FLATTEN void rotate_rows(Rope op, float sign, const void* x, void* out, Range tokens) {
  dispatch_type(op.type, [&]<class T>(T) HWY_ATTR {
    for (int64_t t = tokens.begin; t < tokens.end; ++t) {
      const T* from = static_cast<const T*>(x) + t * op.width;
      T* to = static_cast<T*>(out) + t * op.width;
      std::copy_n(from, op.width, to);
      for (int64_t first = 0; first < op.rotated_head_count * op.head_size; first += op.head_size) {
        rotate_head(op, sign, op.cos_sin + 2 * t * op.rotary_dim, from + first, to + first);
      }
    }
  });
}

}  // namespace
}  // namespace tandem::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tandem::kernels::cpu {

HWY_EXPORT(rotate_rows);

void CpuBackend::apply_rope(const Rope& op, const void* x, void* out) {
  parallel_rows(op.token_count, op.width,
                [&](Range tokens) { HWY_DYNAMIC_DISPATCH(rotate_rows)(op, 1, x, out, tokens); });
}

void CpuBackend::apply_rope_backward(const Rope& op, const void* d_out, const void* /*x*/,
                                     void* d_x, float* /*d_norm_weight*/) {
  parallel_rows(op.token_count, op.width, [&](Range tokens) {
    HWY_DYNAMIC_DISPATCH(rotate_rows)(op, -1, d_out, d_x, tokens);
  });
}

}  // namespace tandem::kernels::cpu
#endif
