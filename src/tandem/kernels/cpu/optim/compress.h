// Quantization and dequantization of floats, on the calling thread. Byte pointers may be unaligned.
#pragma once

#include <cstdint>

namespace tandem::kernels::cpu {

// Writes values / scale in float16, and returns `scale`: a power of two that prevents overflow.
float encode_fp16(const float* values, int64_t size, uint8_t* fp16_bytes);
void decode_fp16(const uint8_t* fp16_bytes, int64_t size, float scale, float* values);

// The signed 8-bit format of kernels/update.h.
void quantize_blockwise8(const float* values, int64_t size, uint8_t* codes, float* scales);
void dequantize_blockwise8(const uint8_t* codes, int64_t size, const float* scales, float* values);

double sum_squares(const float* values, int64_t size);

struct MeanAndStd {
  double mean, std_dev;  // `std_dev` uses the unbiased variance
};
MeanAndStd compute_mean_and_std(const float* values, int64_t size);

// round((value - center) * scale) + 128, clamped to a byte.
void quantize_uniform8(const float* values, int64_t size, float center, float scale,
                       uint8_t* codes);

// sum += factor * values. Returns the sum of the values' squares.
double add_scaled(const float* values, int64_t size, float factor, float* sum);

}  // namespace tandem::kernels::cpu
