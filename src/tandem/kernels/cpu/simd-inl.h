// SIMD helpers for the kernels. Highway includes this file once per instruction set, so its include
// guard toggles.
#if defined(TANDEM_KERNELS_CPU_SIMD_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TANDEM_KERNELS_CPU_SIMD_INL_H
#undef TANDEM_KERNELS_CPU_SIMD_INL_H
#else
#define TANDEM_KERNELS_CPU_SIMD_INL_H
#endif

#include <hwy/highway.h>

#include <cstdint>
#include <numbers>
#include <stdexcept>

#include "tandem/kernels/cpu/gemm/matrix.h"

HWY_BEFORE_NAMESPACE();
namespace tandem::kernels::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;
using BFloat16 = hwy::bfloat16_t;

constexpr hn::ScalableTag<float> kFloats;
constexpr hn::ScalableTag<uint32_t> kWords;
constexpr hn::ScalableTag<int32_t> kIntegers;
constexpr int64_t kLanes = hn::MaxLanes(kFloats);
using Floats = hn::Vec<decltype(kFloats)>;
using Words = hn::Vec<decltype(kWords)>;
using Integers = hn::Vec<decltype(kIntegers)>;

// A tile's sums, one row of its panel and a word of the left operand fill the registers.
constexpr int kPanelVectors = HWY_REGISTERS / 8;
constexpr int64_t kPanelWidth = kPanelVectors * kLanes;

HWY_INLINE Floats splat(float value) { return hn::Set(kFloats, value); }

// Calls `run` with a value of the C++ type that `type` names.
template <class Run>
HWY_INLINE void dispatch_type(Type type, const Run& run) {
  if (type == Type::kFloat32) return run(float{});
  if (type == Type::kBFloat16) return run(BFloat16{});
  throw std::invalid_argument("the CPU kernels support only float32 and bfloat16");
}

// The lanes of one vector in a row: `count` values starting at `index`. Further lanes load as zero.
template <bool kIsFull>
struct VectorSlice {
  template <class Tag>
  HWY_INLINE hn::Vec<Tag> load_as(Tag tag, const hn::TFromD<Tag>* row) const {
    return kIsFull ? hn::LoadU(tag, row + index) : hn::LoadN(tag, row + index, count);
  }
  HWY_INLINE Floats load(const float* row) const { return load_as(kFloats, row); }
  HWY_INLINE Floats load(const BFloat16* row) const {
    return hn::PromoteTo(kFloats, load_as(hn::Rebind<BFloat16, decltype(kFloats)>(), row));
  }

  // For loops whose dependency chains are too long for out-of-order execution to hide load latency.
  template <class T>
  HWY_INLINE void prefetch_ahead(const T* row) const {
    prefetch(reinterpret_cast<const std::byte*>(row + index) + 32 * kCacheLineBytes);
  }

  // value + row, or just the value if `row` is null.
  template <class T>
  HWY_INLINE Floats add_optional(Floats value, const T* row) const {
    return row != nullptr ? value + load(row) : value;
  }

  template <class Tag>
  HWY_INLINE void store_as(Tag tag, hn::Vec<Tag> value, hn::TFromD<Tag>* row) const {
    kIsFull ? hn::StoreU(value, tag, row + index) : hn::StoreN(value, tag, row + index, count);
  }
  HWY_INLINE void store(Floats value, float* row) const { store_as(kFloats, value, row); }
  HWY_INLINE void store(Floats value, BFloat16* row) const {
    const hn::Rebind<BFloat16, decltype(kFloats)> tag;
    store_as(tag, hn::DemoteTo(tag, value), row);  // to nearest, ties to even
  }
  HWY_INLINE void add_to(Floats value, float* row) const { store(load(row) + value, row); }

  // Fills the lanes past the row's end, so that they stay out of a reduction.
  HWY_INLINE Floats fill_tail(Floats value, float fill_value = 0) const {
    return kIsFull ? value : hn::IfThenElse(hn::FirstN(kFloats, count), value, splat(fill_value));
  }

  int64_t index, count;
};

// Calls `visit` with each VectorSlice of a row, with `kCount` values per vector.
template <int64_t kCount = kLanes, class Visit>
HWY_INLINE void for_each_vector(int64_t size, const Visit& visit) {
  int64_t index = 0;
  for (; index + kCount <= size; index += kCount) visit(VectorSlice<true>{index, kCount});
  if (index < size) visit(VectorSlice<false>{index, size - index});
}

// sum + a * b, where each word contains one float or two bfloat16 values.
template <class T>
HWY_INLINE Floats multiply_add(Words a, Words b, Floats sum) {
  if constexpr (hwy::IsSame<T, float>()) {
    return hn::MulAdd(hn::BitCast(kFloats, a), hn::BitCast(kFloats, b), sum);
  } else {
    const hn::ScalableTag<BFloat16> pairs;
    const auto x = hn::BitCast(pairs, a), y = hn::BitCast(pairs, b);
#if HWY_NATIVE_DOT_BF16
    Floats unused = sum;
    return hn::ReorderWidenMulAccumulate(kFloats, x, y, sum, unused);
#else
    return hn::MulEvenAdd(kFloats, x, y, hn::MulOddAdd(kFloats, x, y, sum));
#endif
  }
}

// The same for four bytes in a word: unsigned in `a`, and signed in `b`.
template <class T>
HWY_INLINE Integers multiply_add(Words a, Words b, Integers sum) {
  return hn::SumOfMulQuadAccumulate(kIntegers, hn::BitCast(hn::ScalableTag<uint8_t>(), a),
                                    hn::BitCast(hn::ScalableTag<T>(), b), sum);
}

// The coefficients start with the constant term.
template <class... Rest>
HWY_INLINE Floats evaluate_polynomial(Floats x, float first, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return splat(first);
  } else {
    return hn::MulAdd(evaluate_polynomial(x, rest...), x, splat(first));
  }
}

constexpr float kLog2E = std::numbers::log2e_v<float>;

// 2^x for x < 127; zero below 2^-126, and NaN for NaN. The relative error suits a result of type
// `T`: 2e-7 for float, 1e-4 for bfloat16. Highway's Exp2 is slower, since it supports the full
// range.
template <class T>
HWY_INLINE Floats exp2(Floats x) {
  // The sum rounds x to an integer, and leaves that integer's biased exponent in the low bits.
  const Floats rounding_bias = splat(0x1.8p23F + 127);
  const Floats shifted = x + rounding_bias;
  const Floats power = hn::BitCast(kFloats, hn::ShiftLeft<23>(hn::BitCast(kWords, shifted)));
  const Floats fraction = x - (shifted - rounding_bias);
  // NOLINTBEGIN(modernize-use-std-numbers): minimax fits on [-1/2, 1/2], not Taylor series
  const Floats fit =
      hwy::IsSame<T, float>()
          ? evaluate_polynomial(fraction, 1.0F, 0.693147004F, 0.240222424F, 0.0555073358F,
                                0.00967151765F, 0.00132647424F)
          : evaluate_polynomial(fraction, 1.0F, 0.693282962F, 0.242211372F, 0.055008959F);
  // NOLINTEND(modernize-use-std-numbers)
  return hn::IfThenZeroElse(x < splat(-126), fit * power);
}

// One row's dropout: value `i` is kept if stream_bits(stream, first + i) >= threshold.
class RowDropout {
 public:
  HWY_INLINE RowDropout(const Dropout& dropout, uint32_t stream, int64_t first = 0)
      : start_(stream + static_cast<uint32_t>(first) * kStreamIncrement),
        threshold_(dropout.threshold),
        scale_(dropout.scale),
        active_(dropout.token_keys != nullptr) {}

  static HWY_INLINE RowDropout from_token(const Dropout& dropout, int64_t token) {
    return {dropout, dropout.token_keys != nullptr ? dropout.get_token_stream(token) : 0};
  }

  // Drops or scales the vector of values that starts at `index`.
  HWY_INLINE Floats operator()(Floats values, int64_t index) const {
    return active_ ? values * hn::IfThenZeroElse(compute_drop_mask(index), splat(scale_)) : values;
  }

  // Drops values without scaling the others.
  HWY_INLINE Floats apply_unscaled(Floats values, int64_t index) const {
    return active_ ? hn::IfThenZeroElse(compute_drop_mask(index), values) : values;
  }

 private:
  HWY_INLINE hn::Mask<decltype(kFloats)> compute_drop_mask(int64_t index) const {
    Words x = hn::Set(kWords, start_ + static_cast<uint32_t>(index) * kStreamIncrement) +
              hn::Iota(kWords, 0) * hn::Set(kWords, kStreamIncrement);
    x = (x ^ hn::ShiftRight<16>(x)) * hn::Set(kWords, kMix32First);
    x = (x ^ hn::ShiftRight<15>(x)) * hn::Set(kWords, kMix32Second);
    return hn::RebindMask(kFloats, (x ^ hn::ShiftRight<16>(x)) < hn::Set(kWords, threshold_));
  }

  uint32_t start_, threshold_;
  float scale_;
  bool active_;
};

}  // namespace tandem::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
