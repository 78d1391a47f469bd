#include "tandem/ops/layout.h"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/empty.h>

#include <algorithm>

#include "tandem/runtime/gpu.h"

namespace tandem::ops {
namespace {

template <typename T>
Tensor copy_to_device(std::span<const T> values, c10::Device device) {
  ++runtime::host_input_count;
  const Tensor host =
      at::empty({std::ssize(values)}, at::dtype<T>().pinned_memory(device.is_cuda()));
  std::ranges::copy(values, host.data_ptr<T>());
  return host.to(device, /*non_blocking=*/true);
}

}  // namespace

Dropout::Dropout(double rate, const std::string& name)
    : rate(rate), salt(static_cast<uint32_t>((RandomKey() / name).bits(0))) {}

VarlenLayout::VarlenLayout(std::vector<kernels::Segment> input_segments,
                           std::span<const int32_t> dropout_keys, c10::Device device,
                           LayoutCapacity min_capacity)
    : segments(std::move(input_segments)) {
  std::vector<int32_t> host_positions, query_starts, key_starts, host_key_lengths,
      host_prefix_lengths;
  for (const kernels::Segment& segment : segments) {
    for (int64_t key = segment.key_length - segment.query_length; key < segment.key_length; ++key) {
      host_positions.push_back(key);
    }
    has_contiguous_keys &=
        segment.key_begin ==
        (host_key_lengths.empty() ? 0 : key_starts.back() + host_key_lengths.back());
    is_square &= segment.query_length == segment.key_length;
    has_equal_prefixes &= segment.prefix_length == segments[0].prefix_length;
    host_prefix_lengths.push_back(segment.prefix_length);
    query_starts.push_back(segment.query_begin);
    key_starts.push_back(segment.key_begin);
    host_key_lengths.push_back(segment.key_length);
    max_query_length = std::max(max_query_length, segment.query_length);
    max_key_length = std::max(max_key_length, segment.key_length);
  }
  size_t slot_count = segments.size();
  if (runtime::is_gpu(device)) {
    slot_count = std::bit_ceil(std::max<size_t>(slot_count, min_capacity.slot_count));
    max_query_length = kernels::round_up_to_bucket(std::max(max_query_length, min_capacity.length));
    max_key_length = kernels::round_up_to_bucket(std::max(max_key_length, min_capacity.length));
  }
  const int32_t key_end = key_starts.back() + host_key_lengths.back();
  query_starts.resize(slot_count + 1, host_positions.size());
  key_starts.resize(slot_count + 1, key_end);
  host_key_lengths.resize(slot_count);
  host_prefix_lengths.resize(slot_count);

  positions = upload(host_positions, device);
  cu_seqlens_q = upload(query_starts, device);
  cu_seqlens_k = upload(key_starts, device);
  key_lengths = upload(host_key_lengths, device);
  prefix_lengths = upload(host_prefix_lengths, device);
  if (!dropout_keys.empty()) {
    token_keys = upload(dropout_keys, device);
    first_token_key = dropout_keys[0];
  }
}

kernels::Dropout VarlenLayout::make_kernel_dropout(const Dropout& dropout) const {
  if (!has_dropout(dropout)) return {};
  return {static_cast<const uint32_t*>(token_keys.const_data_ptr()), dropout.salt,
          static_cast<uint32_t>(dropout.rate * 0x1p32), static_cast<float>(1 / (1 - dropout.rate)),
          dropout.index_offset};
}

kernels::PackedSequences VarlenLayout::get_sequences(int64_t key_count) const {
  return {.query_offsets = cu_seqlens_q.const_data_ptr<int32_t>(),
          .key_offsets = cu_seqlens_k.const_data_ptr<int32_t>(),
          .key_lengths = key_lengths.const_data_ptr<int32_t>(),
          .prefix_lengths = prefix_lengths.const_data_ptr<int32_t>(),
          .slot_count = key_lengths.size(0),
          .max_query_length = max_query_length,
          .max_key_length = max_key_length,
          .query_count = get_token_count(),
          .key_count = key_count,
          .has_contiguous_keys = has_contiguous_keys,
          .is_square = is_square,
          .has_equal_prefixes = has_equal_prefixes,
          .is_training = token_keys.defined() || at::GradMode::is_enabled(),
          .first_token_key = first_token_key};
}

VarlenLayout VarlenLayout::select(const Tensor& indices) const {
  VarlenLayout selected = *this;
  selected.segments.clear();
  selected.positions = positions.index_select(0, indices);
  if (token_keys.defined()) selected.token_keys = token_keys.index_select(0, indices);
  return selected;
}

Tensor upload(std::span<const int32_t> values, c10::Device device) {
  return copy_to_device(values, device);
}

Tensor upload(std::span<const float> values, c10::Device device) {
  return copy_to_device(values, device);
}

Tensor upload(std::span<const double> values, c10::Device device) {
  return copy_to_device(values, device);
}

}  // namespace tandem::ops
