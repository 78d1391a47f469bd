#include "tandem/models/batch.h"

#include <algorithm>

namespace tandem::models {
namespace {

// An empty slot costs a little time in attention, and each slot count costs a graph.
constexpr int64_t kMinSlotCount = 16, kSlotGrowth = 4;

// Self-attention segments and their tokens, collected on the host.
struct PackedTokens {
  void add(std::span<const int32_t> tokens, std::span<const int32_t> lengths, RandomKey key) {
    int64_t begin = std::ssize(ids);
    for (const int32_t length : lengths) {
      segments.push_back({begin, length, begin, length});
      begin += length;
    }
    ids.insert(ids.end(), tokens.begin(), tokens.end());
    for (size_t i = 0; has_dropout && i < tokens.size(); ++i) keys.push_back(key.bits(i));
  }

  // A positive `max_length` selects a static shape.
  ops::VarlenLayout make_layout(c10::Device device, int64_t max_length) const {
    if (max_length == 0) return {segments, keys, device};
    int64_t slot_count = kMinSlotCount;
    while (slot_count < std::ssize(segments)) slot_count *= kSlotGrowth;
    return {segments, keys, device, {slot_count, max_length}};
  }

  bool has_dropout;
  std::vector<kernels::Segment> segments;
  std::vector<int32_t> ids, keys;
};

// Appends ignored targets at token 0.
void pad_targets(std::vector<int32_t>& token_indices, std::vector<int32_t>& targets,
                 int64_t count) {
  token_indices.resize(count);
  targets.resize(count, kernels::kIgnoredTarget);
}

// Puts each target at the index of its token.
void scatter_targets(const std::vector<int32_t>& token_indices, std::vector<int32_t>& targets,
                     std::vector<int32_t>& last_target_indices, int64_t token_count) {
  std::vector<int32_t> scattered(token_count, kernels::kIgnoredTarget);
  for (size_t i = 0; i < token_indices.size(); ++i) scattered[token_indices[i]] = targets[i];
  for (int32_t& index : last_target_indices) index = token_indices[index];
  targets = std::move(scattered);
}

// `max_length` is 0 for no padding.
Batch pack_sequences(std::span<const data::PackedSequence> sequences, c10::Device device,
                     std::optional<RandomKey> dropout, int64_t max_length) {
  PackedTokens inputs{dropout.has_value()}, source{dropout.has_value()};
  std::vector<int32_t> targets, target_indices, last_target_indices, type_ids, labels,
      label_token_indices;
  for (const data::PackedSequence& sequence : sequences) {
    const size_t previous_target_count = targets.size();
    for (size_t i = 0; i < sequence.targets.size(); ++i) {
      if (sequence.targets[i] == data::kIgnoreIndex) continue;
      targets.push_back(sequence.targets[i]);
      target_indices.push_back(inputs.ids.size() + i);
    }
    if (targets.size() > previous_target_count) last_target_indices.push_back(targets.size() - 1);

    const bool per_token = sequence.labels.size() == sequence.inputs.size();
    for (size_t i = 0, token = inputs.ids.size(); i < sequence.labels.size();
         token += per_token ? 1 : sequence.segment_lengths[i], ++i) {
      if (sequence.labels[i] == data::kIgnoreIndex) continue;
      labels.push_back(sequence.labels[i]);
      label_token_indices.push_back(token);
    }
    const RandomKey key = dropout.value_or(RandomKey()) / sequence.global_index;
    inputs.add(sequence.inputs, sequence.segment_lengths, key);
    if (sequence.segment_lengths.size() == 1)
      inputs.segments.back().prefix_length = std::ranges::count(sequence.token_types, 0);
    source.add(sequence.source, sequence.source_segment_lengths, key / "source");
    type_ids.insert(type_ids.end(), sequence.token_types.begin(), sequence.token_types.end());
  }

  if (max_length > 0 && !targets.empty()) {
    // A decoder's padding would need a source to attend to.
    const int64_t padded_count = std::min(kernels::round_up_to_bucket(std::ssize(inputs.ids)),
                                          std::ssize(sequences) * max_length);
    while (source.ids.empty() && std::ssize(inputs.ids) < padded_count) {
      const int32_t length = std::min(max_length, padded_count - std::ssize(inputs.ids));
      inputs.add(std::vector<int32_t>(length), {&length, 1}, RandomKey());
    }
    const int64_t token_count = std::ssize(inputs.ids);
    if (!type_ids.empty()) type_ids.resize(token_count);
    const int64_t target_count = round_up(std::ssize(targets), ceil_div(token_count, 4));
    target_count >= token_count
        ? scatter_targets(target_indices, targets, last_target_indices, token_count)
        : pad_targets(target_indices, targets, target_count);
    if (!labels.empty())
      pad_targets(label_token_indices, labels, kernels::round_up_to_bucket(std::ssize(labels)));
  }

  const auto upload = [&](const std::vector<int32_t>& values) {
    return ops::upload(values, device);
  };
  // A decoder's input is often much shorter than its source, so its length is only rounded up.
  const int64_t self_length = source.ids.empty() ? max_length : std::min<int64_t>(max_length, 1);
  Batch batch{
      .rows = inputs.make_layout(device, self_length),
      .ids = upload(inputs.ids),
      .targets = upload(targets),
      .target_indices = targets.size() == inputs.ids.size() ? Tensor() : upload(target_indices),
      .last_target_indices = upload(last_target_indices),
      .type_ids = type_ids.empty() ? Tensor() : upload(type_ids)};
  if (!labels.empty()) batch.labels = Batch::Labels{upload(label_token_indices), upload(labels)};
  if (!source.ids.empty()) {
    batch.source = Batch::Source{source.make_layout(device, max_length), upload(source.ids)};
    for (size_t i = 0; i < inputs.segments.size(); ++i) {
      inputs.segments[i].key_begin = source.segments.at(i).key_begin;
      inputs.segments[i].key_length = source.segments[i].key_length;
    }
    batch.cross_attention_layout = inputs.make_layout(device, self_length);
  }
  return batch;
}

}  // namespace

Batch make_batch(std::span<const data::PackedSequence> sequences, c10::Device device,
                 std::optional<RandomKey> dropout) {
  return pack_sequences(sequences, device, dropout, /*max_length=*/0);
}

Batch make_static_batch(std::span<const data::PackedSequence> sequences, c10::Device device,
                        RandomKey dropout, int64_t max_length) {
  return pack_sequences(sequences, device, dropout, max_length);
}

}  // namespace tandem::models
