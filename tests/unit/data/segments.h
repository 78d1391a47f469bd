// Shared helpers for the tests of the objectives.
#pragma once

#include <format>

#include "tandem/data/objectives/synthetic.h"
#include "tandem/data/sampling/sequence_iterator.h"
#include "unit/data/fixture.h"

namespace tandem::data {

using Ids = std::vector<int32_t>;

// One segment of a packed sequence.
struct Segment {
  Ids inputs, targets, source, types;
  int32_t label = kIgnoreIndex;

  auto operator<=>(const Segment&) const = default;
};

class ExampleTest : public DataTest {
 protected:
  // The objective's special tokens follow the EOS token.
  void set_objective(Objective objective) {
    options.objective = objective;
    options.holdout = 0;
    special_tokens_ = get_required_tokens(options);
    tokenizer.vocab_size = kEosId + 1 + static_cast<int32_t>(special_tokens_.size());
    tokenizer.fingerprint = get_objective_name(objective);
    tokenizer.token_to_id = [this](std::string_view token) -> std::optional<int32_t> {
      const auto found = std::ranges::find(special_tokens_, token);
      if (found == special_tokens_.end()) return std::nullopt;
      return kEosId + 1 + (found - special_tokens_.begin());
    };
    tokenizer.is_special = [](int32_t id) { return id >= kEosId; };
    tokenizer.id_to_bytes = [this](int32_t id) {
      return id < kEosId    ? std::string(1, static_cast<char>(id))
             : id == kEosId ? "$"
                            : special_tokens_[id - kEosId - 1];
    };
  }

  PreparedData prepare_file(const std::string& name, std::string_view content) {
    options.train = {directory.write(name, content)};
    return prepare_data(options, tokenizer);
  }

  // The EOS token is `$`, and kIgnoreIndex is `_`.
  std::string decode_ids(std::span<const int32_t> ids) const {
    std::string text;
    for (const int32_t id : ids) text += id == kIgnoreIndex ? "_" : tokenizer.id_to_bytes(id);
    return text;
  }

  // Also checks the sequence's lengths.
  std::vector<Segment> split_segments(const PackedSequence& sequence) const {
    EXPECT_LE(sequence.inputs.size(), get_max_decoder_length(options));
    EXPECT_LE(sequence.source.size(), options.length);
    EXPECT_FALSE(sequence.segment_lengths.empty());
    const auto take_prefix = [](std::span<const int32_t>& ids, size_t size) {
      if (size == 0 || size > ids.size()) throw std::logic_error("a segment of a wrong size");
      const auto part = std::exchange(ids, ids.subspan(size)).first(size);
      return Ids(part.begin(), part.end());
    };
    std::span<const int32_t> inputs = sequence.inputs, targets = sequence.targets,
                             source = sequence.source, sizes = sequence.source_segment_lengths,
                             types = sequence.token_types, labels = sequence.labels;
    std::vector<Segment> segments;
    for (const int32_t size : sequence.segment_lengths) {
      Segment& segment =
          segments.emplace_back(take_prefix(inputs, size), take_prefix(targets, size));
      if (has_source(options.objective))
        segment.source = take_prefix(source, take_prefix(sizes, 1)[0]);
      if (options.objective != Objective::kMasked) continue;
      segment.types = take_prefix(types, size);
      segment.label = take_prefix(labels, 1)[0];
    }
    for (const auto rest : {inputs, targets, source, sizes, types, labels}) {
      EXPECT_TRUE(rest.empty());
    }
    return segments;
  }

  std::vector<Segment> read_epoch(const Dataset& dataset, int64_t index = 0,
                                  uint64_t seed = 0) const {
    SequenceIterator iterator(dataset, RandomKey(seed), options.shuffle);
    std::vector<Segment> result;
    for (int64_t i = 0; i < dataset.get_sequence_count(); ++i) {
      const auto segments =
          split_segments(iterator.get_sequence(index * dataset.get_sequence_count() + i));
      result.insert(result.end(), segments.begin(), segments.end());
    }
    return result;
  }

  // Each segment as "SOURCE>INPUTS>TARGETS", or without a source "INPUTS>TARGETS".
  Strings format_segments(const Dataset& dataset, int64_t index = 0) const {
    Strings result;
    for (const Segment& segment : read_epoch(dataset, index)) {
      result.push_back((segment.source.empty() ? "" : decode_ids(segment.source) + ">") +
                       decode_ids(segment.inputs) + ">" + decode_ids(segment.targets));
    }
    return result;
  }

  static std::string make_random_letters(int64_t size, RandomKey key) {
    std::string text;
    for (int64_t i = 0; i < size; ++i) text += static_cast<char>('a' + key.uniform_int(i, 26));
    return text;
  }

 private:
  Strings special_tokens_;
};

}  // namespace tandem::data
