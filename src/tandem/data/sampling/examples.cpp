#include "tandem/data/sampling/examples.h"

#include <algorithm>

#include "tandem/data/objectives/synthetic.h"
#include "tandem/data/sampling/permutation.h"

namespace tandem::data {
namespace {

// This determines the content of the sequences, so changing it breaks resumption of stored runs.
constexpr size_t kMaxOpenSequences = 256;

std::pair<int32_t, int32_t> get_example_lengths(const Example& example) {
  return {example.source_length, example.input_length};
}

// Sequence s contains the examples slots[starts[s] .. starts[s + 1]).
struct Packing {
  std::vector<int64_t> slots, starts = {0};
};

// Best-fit packing with a bounded number of open sequences. Examples arrive in random order, not
// sorted by length, so that a sequence mixes long and short ones and the number of examples per
// optimizer step varies little.
class BestFitPacker {
 public:
  BestFitPacker(std::span<const Example> examples, const DataOptions& options)
      : examples_(examples),
        max_source_length_(has_source(options.objective) ? options.length.value() : 0),
        max_input_length_(get_max_decoder_length(options)),
        max_open_count_(options.shuffle ? kMaxOpenSequences : 1) {
    for (const Example& example : examples) {
      min_source_length_ = std::min(min_source_length_, example.source_length);
      min_input_length_ = std::min(min_input_length_, example.input_length);
    }
  }

  void add(int64_t index) {
    const auto [source_length, input_length] = get_example_lengths(examples_[index]);
    auto sequence = find_best_fit(source_length, input_length);
    if (sequence == open_sequences_.end()) {
      if (open_sequences_.size() == max_open_count_) close_sequence(find_best_fit(0, 0));
      sequence = open_sequences_.insert(open_sequences_.end(),
                                        {max_source_length_, max_input_length_, {}});
    }
    sequence->source_capacity -= source_length;
    sequence->input_capacity -= input_length;
    sequence->examples.push_back(index);
    if (sequence->source_capacity < min_source_length_ ||
        sequence->input_capacity < min_input_length_)
      close_sequence(sequence);
  }

  Packing finish() {
    while (!open_sequences_.empty()) close_sequence(open_sequences_.begin());
    return std::move(packing_);
  }

 private:
  struct OpenSequence {
    int64_t source_capacity, input_capacity;
    std::vector<int64_t> examples;
  };

  // Returns the open sequence with the least remaining capacity that still fits both lengths.
  std::vector<OpenSequence>::iterator find_best_fit(int32_t source_length, int32_t input_length) {
    auto best = open_sequences_.end();
    int64_t min_capacity = std::numeric_limits<int64_t>::max();
    for (auto sequence = open_sequences_.begin(); sequence != open_sequences_.end(); ++sequence) {
      const int64_t capacity = sequence->source_capacity + sequence->input_capacity;
      if (sequence->source_capacity < source_length || sequence->input_capacity < input_length ||
          capacity >= min_capacity)
        continue;
      best = sequence;
      min_capacity = capacity;
    }
    return best;
  }

  void close_sequence(std::vector<OpenSequence>::iterator sequence) {
    packing_.slots.insert(packing_.slots.end(), sequence->examples.begin(),
                          sequence->examples.end());
    packing_.starts.push_back(std::ssize(packing_.slots));
    std::swap(*sequence, open_sequences_.back());
    open_sequences_.pop_back();
  }

  std::span<const Example> examples_;
  int64_t max_source_length_, max_input_length_;
  size_t max_open_count_;
  int32_t min_source_length_ = std::numeric_limits<int32_t>::max(),
          min_input_length_ = min_source_length_;
  std::vector<OpenSequence> open_sequences_;
  Packing packing_;
};

class PackedExampleDataset final : public SequenceDataset {
 public:
  PackedExampleDataset(ExampleList examples, std::string fingerprint, const DataOptions& options)
      : examples_(std::move(examples)),
        fingerprint_(std::move(fingerprint)),
        is_sorted_by_length_(options.shuffle) {
    if (is_sorted_by_length_) std::ranges::stable_sort(examples_.items, {}, get_example_lengths);
    BestFitPacker packer(examples_.items, options);
    const int64_t count = std::ssize(examples_.items);
    for (int64_t i = 0; i < count; ++i)
      packer.add(is_sorted_by_length_ ? permute(i, count, RandomKey()) : i);
    packing_ = packer.finish();
    examples_.counts.sequence_count = std::ssize(packing_.starts) - 1;
  }

  std::string get_fingerprint() const override { return fingerprint_; }
  DatasetCounts get_counts() const override { return examples_.counts; }

  std::unique_ptr<Sampler> make_sampler(RandomKey key, bool shuffle) const override {
    return make_stateless_sampler([=, this](int64_t global_index) {
      const int64_t sequence_count = examples_.counts.sequence_count;
      return build_sequence(global_index % sequence_count, key / (global_index / sequence_count),
                            shuffle);
    });
  }

 private:
  PackedSequence build_sequence(int64_t index, RandomKey epoch_key, bool shuffle) const {
    if (shuffle) index = permute(index, examples_.counts.sequence_count, epoch_key / "rows");
    const RandomKey slot_key = epoch_key / "places", noise_key = epoch_key / "noise";
    PackedSequence sequence;
    for (int64_t slot = packing_.starts[index]; slot < packing_.starts[index + 1]; ++slot) {
      const Example* example = &examples_.items[packing_.slots[slot]];
      if (shuffle && is_sorted_by_length_) {
        const std::span same_length_examples = std::ranges::equal_range(
            examples_.items, get_example_lengths(*example), {}, get_example_lengths);
        example = &same_length_examples[permute(example - same_length_examples.data(),
                                                std::ssize(same_length_examples),
                                                slot_key / same_length_examples[0].start)];
      }
      examples_.write(*example, noise_key / example->start, sequence);
    }
    return sequence;
  }

  ExampleList examples_;
  std::string fingerprint_;
  // Whether the examples are sorted by shape, and not in their stored order.
  bool is_sorted_by_length_;
  Packing packing_;
};

}  // namespace

void ExampleList::add(int64_t start, int64_t size, int64_t source_length, int64_t input_length,
                      int64_t target_count) {
  items.push_back({start, static_cast<int32_t>(size), static_cast<int32_t>(source_length),
                   static_cast<int32_t>(input_length)});
  counts.example_count += 1;
  counts.target_count += target_count;
}

std::shared_ptr<const SequenceDataset> pack_examples(ExampleList examples, std::string fingerprint,
                                                     const DataOptions& options) {
  return std::make_shared<PackedExampleDataset>(std::move(examples), std::move(fingerprint),
                                                options);
}

void add_causal_segment(std::span<const int32_t> ids, PackedSequence& sequence) {
  sequence.inputs.insert(sequence.inputs.end(), ids.begin(), ids.end() - 1);
  sequence.targets.insert(sequence.targets.end(), ids.begin() + 1, ids.end());
  sequence.segment_lengths.push_back(static_cast<int32_t>(ids.size() - 1));
}

void add_source_and_target(std::span<const int32_t> source, std::span<const int32_t> target,
                           int32_t decoder_start_token_id, PackedSequence& sequence) {
  sequence.source.insert(sequence.source.end(), source.begin(), source.end());
  sequence.source_segment_lengths.push_back(static_cast<int32_t>(source.size()));
  std::vector<int32_t> ids = {decoder_start_token_id};
  ids.insert(ids.end(), target.begin(), target.end());
  add_causal_segment(ids, sequence);
}

}  // namespace tandem::data
