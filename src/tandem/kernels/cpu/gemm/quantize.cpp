#include "tandem/kernels/cpu/gemm/quantize.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "tandem/kernels/cpu/gemm/quantize.cpp"
#include <hwy/foreach_target.h>

#include "tandem/kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tandem::kernels::cpu::HWY_NAMESPACE {
namespace {

constexpr float kMaxCode = 127;
constexpr int32_t kZeroPoint = 128;
constexpr hn::ScalableTag<uint16_t> kUint16s;
using Uint16s = hn::Vec<decltype(kUint16s)>;

// Magnitudes are compared by their bits, where NaN is the largest.
HWY_INLINE Uint16s update_max_abs(Uint16s max_abs, Uint16s values) {
  return hn::Max(max_abs, values & hn::Set(kUint16s, 0x7FFF));
}

// A nonzero lower bound, so that every scale has an inverse.
HWY_INLINE Uint16s get_min_magnitude() {
  return hn::Set(kUint16s, hwy::BitCastScalar<uint16_t>(hwy::BF16FromF32(1e-30F)));
}

HWY_INLINE Floats unpack_low(Words pairs) { return hn::BitCast(kFloats, hn::ShiftLeft<16>(pairs)); }
HWY_INLINE Floats unpack_high(Words pairs) {
  return hn::BitCast(kFloats, pairs & hn::Set(kWords, 0xFFFF0000));
}

// From -1/2 to 1/2.
HWY_INLINE Floats generate_rounding_noise(Floats values, int64_t index) {
  const Words seeds = hn::BitCast(kWords, values) + hn::Iota(kWords, index);
  const Integers mixed = hn::BitCast(kIntegers, seeds * hn::Set(kWords, kStreamIncrement));
  return hn::ConvertTo(kFloats, mixed) * splat(0x1p-32F);
}

HWY_FLATTEN void quantize_rows(Matrix from, GemmShape block, Rounding rounding, Matrix to,
                               float* scales) {
  const hn::Rebind<uint8_t, decltype(kIntegers)> bytes;
  for (int64_t row = 0; row < block.m; ++row) {
    Uint16s max_abs = get_min_magnitude();
    for_each_vector<2 * kLanes>(block.k, [&](auto slice) HWY_ATTR {
      max_abs = update_max_abs(max_abs, slice.load_as(kUint16s, from.row<uint16_t>(row)));
    });
    const uint32_t bits = hn::ReduceMax(kUint16s, max_abs);
    scales[row] = hwy::BitCastScalar<float>(bits << 16) / kMaxCode;
    const Floats inverse = splat(1 / scales[row]);
    auto* codes = reinterpret_cast<uint8_t*>(to.at(row).data);
    for_each_vector(block.k, [&](auto slice) HWY_ATTR {
      Floats values = slice.load(from.row<BFloat16>(row)) * inverse;
      if (rounding == Rounding::kStochastic) values += generate_rounding_noise(values, slice.index);
      const Integers code = hn::NearestInt(values) + hn::Set(kIntegers, kZeroPoint);
      hn::Store(hn::DemoteTo(bytes, code), bytes, codes + slice.index);
    });
  }
}

// Each vector lane contains one word of a different column.
HWY_FLATTEN void quantize_panels(Panels panels, GemmShape block, float* scales,
                                 int32_t* initial_sums) {
  const int64_t word_count = count_words(Type::kBFloat16, block.k);
  for (int64_t column = 0; column < block.n; column += kLanes) {
    uint32_t* first = panels.words + column / kPanelWidth * panels.k_word_count * kPanelWidth +
                      column % kPanelWidth;
    const auto load = [&](int64_t word) HWY_ATTR {
      return word < word_count ? hn::Load(kWords, first + word * kPanelWidth) : hn::Zero(kWords);
    };
    Uint16s max_abs = get_min_magnitude();
    for (int64_t word = 0; word < word_count; ++word) {
      max_abs = update_max_abs(max_abs, hn::BitCast(kUint16s, load(word)));
    }
    const Words max_abs_pairs =
        hn::BitCast(kWords, hn::Max(max_abs, hn::Reverse2(kUint16s, max_abs)));
    const Floats scale = unpack_low(max_abs_pairs) / splat(kMaxCode), inverse = splat(1) / scale;
    const auto quantize_to_byte = [&](Floats values, int byte) HWY_ATTR {
      const Words rounded = hn::BitCast(kWords, hn::NearestInt(values * inverse));
      return hn::ShiftLeftSame(rounded & hn::Set(kWords, 0xFF), 8 * byte);
    };
    Integers zero_point_sum = hn::Zero(kIntegers);
    for (int64_t word = 0; word < word_count; word += 2) {
      const Words low = load(word), high = load(word + 1);
      const Words codes =
          quantize_to_byte(unpack_low(low), 0) | quantize_to_byte(unpack_high(low), 1) |
          quantize_to_byte(unpack_low(high), 2) | quantize_to_byte(unpack_high(high), 3);
      hn::Store(codes, kWords, first + word / 2 * kPanelWidth);
      zero_point_sum =
          multiply_add<int8_t>(hn::Set(kWords, 0x01010101U * kZeroPoint), codes, zero_point_sum);
    }
    hn::Store(scale, kFloats, scales + column);
    hn::Store(hn::Neg(zero_point_sum), kIntegers, initial_sums + column);
  }
}

}  // namespace
}  // namespace tandem::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tandem::kernels::cpu {

HWY_EXPORT(quantize_rows);
HWY_EXPORT(quantize_panels);

QuantizedOperands::QuantizedOperands(Scratch& scratch, const GemmShape& max_shape)
    : left(scratch.allocate_matrix(Type::kFloat32, max_shape.m, ceil_div(max_shape.k, 4))),
      left_scales_(scratch.allocate<float>(max_shape.m)),
      right_scales_(scratch.allocate<float>(round_up(max_shape.n, kTileColumns))),
      initial_sums_(scratch.allocate<int32_t>(round_up(max_shape.n, kTileColumns))) {}

void QuantizedOperands::quantize_left(const Matrix& from, int64_t row, const GemmShape& block,
                                      Rounding rounding) const {
  HWY_DYNAMIC_DISPATCH(quantize_rows)(from.at(row), block, rounding, left.at(row),
                                      left_scales_ + row);
}

void QuantizedOperands::quantize_right(const Panels& panels, const GemmShape& block) const {
  HWY_DYNAMIC_DISPATCH(quantize_panels)(panels, block, right_scales_, initial_sums_);
}

}  // namespace tandem::kernels::cpu
#endif
