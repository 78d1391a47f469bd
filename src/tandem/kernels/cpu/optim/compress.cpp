#include "tandem/kernels/cpu/optim/compress.h"

#include <cmath>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "tandem/kernels/cpu/optim/compress.cpp"
#include <hwy/foreach_target.h>

#include "tandem/kernels/cpu/optim/moments-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tandem::kernels::cpu::HWY_NAMESPACE {
namespace {

constexpr hn::Rebind<hwy::float16_t, decltype(kFloats)> kFloat16s;
constexpr hn::Repartition<uint8_t, decltype(kFloat16s)> kFloat16Bytes;

template <bool kIsFull>
HWY_INLINE VectorSlice<kIsFull> to_byte_slice(VectorSlice<kIsFull> slice) {
  return {2 * slice.index, 2 * slice.count};
}

// Sums transform(value) over `values`, in double.
template <class Transform>
HWY_INLINE double sum_transformed(const float* values, int64_t size, const Transform& transform) {
  const hn::ScalableTag<double> doubles;
  auto low = hn::Zero(doubles), high = hn::Zero(doubles);
  for_each_vector(size, [&](auto slice) HWY_ATTR {
    const Floats x = slice.load(values);
    low += transform(hn::PromoteLowerTo(doubles, x));
    high += transform(hn::PromoteUpperTo(doubles, x));
  });
  return hn::ReduceSum(doubles, low + high);
}

double sum_squares_impl(const float* values, int64_t size) {
  return sum_transformed(values, size, [](auto x) HWY_ATTR { return x * x; });
}

float encode_fp16_impl(const float* values, int64_t size, uint8_t* fp16_bytes) {
  Floats max_abs = splat(0);
  for_each_vector(
      size, [&](auto slice) HWY_ATTR { max_abs = hn::Max(max_abs, hn::Abs(slice.load(values))); });
  const int exponent = std::clamp(std::ilogb(hn::ReduceMax(kFloats, max_abs)), -100, 127) - 14;
  const Floats inverse = splat(std::ldexp(1.0F, -exponent));
  for_each_vector(size, [&](auto slice) HWY_ATTR {
    const auto rounded = hn::DemoteTo(kFloat16s, slice.load(values) * inverse);
    to_byte_slice(slice).store_as(kFloat16Bytes, hn::BitCast(kFloat16Bytes, rounded), fp16_bytes);
  });
  return std::ldexp(1.0F, exponent);
}

void decode_fp16_impl(const uint8_t* fp16_bytes, int64_t size, float scale, float* values) {
  for_each_vector(size, [&](auto slice) HWY_ATTR {
    const auto stored =
        hn::BitCast(kFloat16s, to_byte_slice(slice).load_as(kFloat16Bytes, fp16_bytes));
    slice.store(hn::PromoteTo(kFloats, stored) * splat(scale), values);
  });
}

void quantize_block(const float* values, Range block, Moment moment) {
  const MomentBlock<true> codes(moment, block);
  std::copy_n(values + block.begin, block.size(), codes.values());
  codes.store();
}

void dequantize_block(Moment moment, Range block, float* values) {
  const MomentBlock<true> codes(moment, block);
  std::copy_n(codes.values(), block.size(), values + block.begin);
}

MeanAndStd compute_mean_and_std_impl(const float* values, int64_t size) {
  const double mean = sum_transformed(values, size, [](auto x) HWY_ATTR { return x; }) / size;
  const double squared_deviations =
      std::max(0.0, sum_squares_impl(values, size) - size * mean * mean);
  return {mean, std::sqrt(squared_deviations / std::max<int64_t>(1, size - 1))};
}

void quantize_uniform8_impl(const float* values, int64_t size, float center, float scale,
                            uint8_t* codes) {
  const hn::Rebind<uint8_t, decltype(kFloats)> bytes;
  for_each_vector(size, [&](auto slice) HWY_ATTR {
    const Floats code = (slice.load(values) - splat(center)) * splat(scale) + splat(128);
    slice.store_as(bytes, hn::DemoteTo(bytes, hn::NearestInt(code)), codes);
  });
}

double add_scaled_impl(const float* values, int64_t size, float factor, float* sum) {
  for_each_vector(
      size, [&](auto slice) HWY_ATTR { slice.add_to(slice.load(values) * splat(factor), sum); });
  return sum_squares_impl(values, size);
}

}  // namespace
}  // namespace tandem::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tandem::kernels::cpu {

HWY_EXPORT(encode_fp16_impl);
HWY_EXPORT(decode_fp16_impl);
HWY_EXPORT(quantize_block);
HWY_EXPORT(dequantize_block);
HWY_EXPORT(sum_squares_impl);
HWY_EXPORT(compute_mean_and_std_impl);
HWY_EXPORT(quantize_uniform8_impl);
HWY_EXPORT(add_scaled_impl);

float encode_fp16(const float* values, int64_t size, uint8_t* fp16_bytes) {
  return HWY_DYNAMIC_DISPATCH(encode_fp16_impl)(values, size, fp16_bytes);
}

void decode_fp16(const uint8_t* fp16_bytes, int64_t size, float scale, float* values) {
  HWY_DYNAMIC_DISPATCH(decode_fp16_impl)(fp16_bytes, size, scale, values);
}

void quantize_blockwise8(const float* values, int64_t size, uint8_t* codes, float* scales) {
  for_each_block({0, size}, kMomentBlockSize, [&](Range block) {
    HWY_DYNAMIC_DISPATCH(quantize_block)(values, block, {codes, scales});
  });
}

void dequantize_blockwise8(const uint8_t* codes, int64_t size, const float* scales, float* values) {
  // Only `store` writes to a moment.
  const Moment moment{const_cast<uint8_t*>(codes), const_cast<float*>(scales)};
  for_each_block({0, size}, kMomentBlockSize, [&](Range block) {
    HWY_DYNAMIC_DISPATCH(dequantize_block)(moment, block, values);
  });
}

double sum_squares(const float* values, int64_t size) {
  return HWY_DYNAMIC_DISPATCH(sum_squares_impl)(values, size);
}

MeanAndStd compute_mean_and_std(const float* values, int64_t size) {
  return HWY_DYNAMIC_DISPATCH(compute_mean_and_std_impl)(values, size);
}

void quantize_uniform8(const float* values, int64_t size, float center, float scale,
                       uint8_t* codes) {
  HWY_DYNAMIC_DISPATCH(quantize_uniform8_impl)(values, size, center, scale, codes);
}

double add_scaled(const float* values, int64_t size, float factor, float* sum) {
  return HWY_DYNAMIC_DISPATCH(add_scaled_impl)(values, size, factor, sum);
}

}  // namespace tandem::kernels::cpu
#endif
