#include "tandem/data/sampling/mixture.h"

#include <algorithm>
#include <cmath>
#include <format>
#include <ranges>

#include "tandem/core/strings.h"
#include "tandem/io/hash.h"

namespace tandem::data {
namespace {

// Maps each sequence index to a set. The sets are bisected recursively, and each pair of halves is
// interleaved as in Bresenham's line algorithm.
class MixtureSchedule {
 public:
  explicit MixtureSchedule(const std::vector<MixtureComponent>& sets) {
    const double max_weight = std::ranges::max(sets, {}, &MixtureComponent::weight).weight;
    // Integer weights produce the same schedule on every machine.
    for (const MixtureComponent& set : sets) {
      cumulative_weights_.push_back(
          cumulative_weights_.back() +
          std::max<int64_t>(1, std::llround(set.weight / max_weight * 0x1p40)));
    }
  }

  // Returns how many of the first `sequence_count` sequences come from `set_index`.
  int64_t count_sequences(size_t set_index, int64_t sequence_count) const {
    for (size_t low = 0, high = cumulative_weights_.size() - 1; high - low > 1;) {
      const size_t middle = (low + high) / 2;
      const int64_t total_weight = cumulative_weights_[high] - cumulative_weights_[low];
      const auto left_count = static_cast<int64_t>(
          (__int128{sequence_count} * (cumulative_weights_[middle] - cumulative_weights_[low]) +
           total_weight / 2) /
          total_weight);
      sequence_count = set_index < middle ? left_count : sequence_count - left_count;
      (set_index < middle ? high : low) = middle;
    }
    return sequence_count;
  }

  size_t find_set_index(int64_t global_index) const {
    size_t set_index = 0;
    while (count_sequences(set_index, global_index + 1) == count_sequences(set_index, global_index))
      ++set_index;
    return set_index;
  }

 private:
  std::vector<int64_t> cumulative_weights_ = {0};
};

class MixtureSampler final : public Sampler {
 public:
  MixtureSampler(const std::vector<MixtureComponent>& sets, RandomKey key, bool shuffle)
      : schedule_(sets) {
    for (const MixtureComponent& set : sets)
      samplers_.push_back(set.sequences->make_sampler(key / set.name, shuffle));
  }

  PackedSequence get_sequence(int64_t global_index) override {
    const size_t set_index = schedule_.find_set_index(global_index);
    return samplers_[set_index]->get_sequence(schedule_.count_sequences(set_index, global_index));
  }

  std::string get_cursor(int64_t next_index) const override {
    std::vector<std::string> cursors(samplers_.size());
    for (size_t set_index = 0; set_index < samplers_.size(); ++set_index) {
      cursors[set_index] =
          samplers_[set_index]->get_cursor(schedule_.count_sequences(set_index, next_index));
    }
    return std::ranges::all_of(cursors, &std::string::empty) ? "" : join(cursors, ";");
  }

  // Each sampler ignores the cursors of the others.
  void restore_cursor(const std::string& cursor) override {
    for (const auto part : std::views::split(cursor, ';')) {
      for (const auto& sampler : samplers_) sampler->restore_cursor({part.begin(), part.end()});
    }
  }

 private:
  MixtureSchedule schedule_;
  std::vector<std::unique_ptr<Sampler>> samplers_;
};

class MixtureDataset final : public SequenceDataset {
 public:
  explicit MixtureDataset(std::vector<MixtureComponent> sets) : sets_(std::move(sets)) {}

  std::string get_fingerprint() const override {
    io::Hash hash;
    for (const MixtureComponent& set : sets_) {
      hash.add(std::format("{} {}\n", set.sequences->get_fingerprint(), set.name));
    }
    return hash.to_hex();
  }

  bool has_known_size() const override {
    return std::ranges::all_of(
        sets_, [](const MixtureComponent& set) { return set.sequences->has_known_size(); });
  }

  DatasetCounts get_counts() const override {
    DatasetCounts total_counts;
    for (const MixtureComponent& set : sets_) total_counts += set.sequences->get_counts();
    total_counts.example_count = total_counts.target_count = 0;
    total_counts.is_target_count_approximate = true;
    const MixtureSchedule schedule(sets_);
    bool has_concatenated_set = false;
    for (size_t set = 0; set < sets_.size(); ++set) {
      const DatasetCounts set_counts = sets_[set].sequences->get_counts();
      const __int128 sequence_count = schedule.count_sequences(set, total_counts.sequence_count);
      total_counts.example_count += static_cast<int64_t>(sequence_count * set_counts.example_count /
                                                         set_counts.sequence_count);
      total_counts.target_count += static_cast<int64_t>(sequence_count * set_counts.target_count /
                                                        set_counts.sequence_count);
      has_concatenated_set |= set_counts.example_count == 0;
    }
    if (has_concatenated_set) total_counts.example_count = 0;
    return total_counts;
  }

  std::unique_ptr<Sampler> make_sampler(RandomKey key, bool shuffle) const override {
    return std::make_unique<MixtureSampler>(sets_, key, shuffle);
  }

 private:
  std::vector<MixtureComponent> sets_;
};

}  // namespace

std::shared_ptr<const SequenceDataset> make_mixture_dataset(std::vector<MixtureComponent> sets) {
  return std::make_shared<MixtureDataset>(std::move(sets));
}

}  // namespace tandem::data
