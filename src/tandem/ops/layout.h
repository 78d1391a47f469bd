#pragma once

#include <ATen/core/Tensor.h>

#include <span>
#include <string>
#include <vector>

#include "tandem/kernels/backend.h"

namespace tandem::ops {

using at::Tensor;

struct Dropout {
  Dropout() = default;
  // `name` is hashed into `salt`, so that each dropout layer has independent masks.
  Dropout(double rate, const std::string& name);

  double rate = 0;
  uint32_t salt = 0;
  uint32_t index_offset = 0;  // the global index of this rank's first column or head
};

struct LayoutCapacity {
  int64_t slot_count = 0, length = 0;
};

// Variable-length attention metadata: the partition of a [tokens, width] activation into segments.
struct VarlenLayout {
  // The segments' queries must tile the tokens in order. `dropout_keys` contains a random key for
  // each token, and is empty outside training. On a GPU the number of slots and the maximum lengths
  // are rounded up, to at least `min_capacity`, so that few execution plans serve all batches.
  VarlenLayout(std::vector<kernels::Segment> input_segments, std::span<const int32_t> dropout_keys,
               c10::Device device, LayoutCapacity min_capacity = {});

  int64_t get_token_count() const { return positions.size(0); }
  bool has_dropout(const Dropout& dropout) const {
    return dropout.rate > 0 && token_keys.defined();
  }
  kernels::Dropout make_kernel_dropout(const Dropout& dropout) const;
  // For attention to `key_count` rows of keys.
  kernels::PackedSequences get_sequences(int64_t key_count) const;
  // The layout of the tokens at `indices`, for per-token ops. Their dropout masks are unchanged.
  VarlenLayout select(const Tensor& indices) const;

  std::vector<kernels::Segment> segments;
  int64_t max_query_length = 0, max_key_length = 0;
  uint32_t first_token_key = 0;
  bool has_contiguous_keys = true, is_square = true, has_equal_prefixes = true;

  // On the device, in int32.
  Tensor positions;       // [tokens], within the segment's keys
  Tensor token_keys;      // [tokens]
  Tensor cu_seqlens_q;    // [slots + 1]; a slot past the segments has length 0
  Tensor cu_seqlens_k;    // [slots + 1]
  Tensor key_lengths;     // [slots]
  Tensor prefix_lengths;  // [slots]
  // Optional, for self-attention with no gradient: for each key index, the index of the token that
  // provides the key. It lets segments share a prefix.
  Tensor key_token_indices;
};

// Class indices in int32, or kernels::kIgnoredTarget.
struct Targets {
  Targets(Tensor ids = {}) : ids(std::move(ids)) {}

  int64_t size() const { return ids.numel(); }

  Tensor ids;
  // Optional: a float32 scalar that multiplies their loss term. It is in device memory, so that a
  // CUDA graph serves any value.
  Tensor weight;
};

// Copies to `device` asynchronously.
Tensor upload(std::span<const int32_t> values, c10::Device device);
Tensor upload(std::span<const float> values, c10::Device device);
Tensor upload(std::span<const double> values, c10::Device device);

}  // namespace tandem::ops
