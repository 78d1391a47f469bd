// The adapter of cuDNN's fused attention on packed sequences.
#pragma once

#include <array>
#include <compare>
#include <optional>

#include "tandem/kernels/backend.h"

namespace tandem::kernels::cuda::cudnn {

// Everything that an execution plan depends on. Strides are in elements per token. Each gradient
// has the layout of its tensor.
struct AttentionShape {
  Type type;
  int64_t slot_count, heads, key_heads, head_size;
  int64_t max_query_length, max_key_length;
  int64_t max_query_count, max_key_count;  // over all slots
  int64_t query_stride, key_stride;
  // The bias is [bias_heads, max_query_length, max_key_length], and is added after scaling.
  int64_t bias_heads;  // 0 for no bias
  bool bias_gradient;
  bool causal;
  // The statistics are [query tokens, heads], and otherwise [slots, heads, max_query_length].
  bool ragged_statistics;
  float scale, dropout_rate;

  auto operator<=>(const AttentionShape&) const = default;
};

// Indices of a call's arrays. Lengths are int32 [slots]. Offsets are int64 [slots + 1], in
// elements. The dropout seed and offset are one int64 each.
enum Array {
  kQuery,
  kKey,
  kValue,
  kOutput,
  kStatistics,
  kBias,
  kQueryLengths,
  kKeyLengths,
  kQueryOffsets,
  kKeyOffsets,
  kOutputOffsets,
  kStatisticsOffsets,
  kDropoutSeed,
  kDropoutOffset,
  kOutputGradient,
  kQueryGradient,
  kKeyGradient,
  kValueGradient,
  kBiasGradient,
  kArrayCount
};
using Arrays = std::array<void*, kArrayCount>;

enum class Pass { kForward, kBackward };

int64_t get_version();

// Builds and caches the plan. Returns nothing if cuDNN has no engine for `shape`.
std::optional<int64_t> get_workspace_bytes(const AttentionShape& shape, Pass pass);

// Arrays that `shape` and `pass` do not use are null.
void run_attention(const AttentionShape& shape, Pass pass, const Arrays& arrays, void* workspace,
                   void* stream);

}  // namespace tandem::kernels::cuda::cudnn
