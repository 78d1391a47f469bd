// The interfaces that implement Dataset and SequenceIterator.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "tandem/core/random.h"
#include "tandem/data/sampling/packed_sequence.h"

namespace tandem::data {

// The counts of one epoch.
struct DatasetCounts {
  // A dataset consists of either documents or records.
  int64_t document_count = 0, record_count = 0;
  // 0 for concatenate-and-chunk packing.
  int64_t example_count = 0;
  int64_t target_count = 0, sequence_count = 0;
  // Whether the number of targets depends on the noise key, so that `target_count` approximates its
  // mean.
  bool is_target_count_approximate = false;
  // Truncated records, records dropped as too long, and records or documents dropped for having no
  // target.
  int64_t truncated_count = 0, dropped_too_long_count = 0, no_target_count = 0;
  // Of records that must fit in one sequence, before truncation or dropping: how many there are,
  // how many are too long, and the largest and the total number of inputs that they need.
  int64_t unsplit_count = 0, too_long_count = 0, max_record_length = 0, total_record_length = 0;

  DatasetCounts& operator+=(const DatasetCounts& other) {
    document_count += other.document_count;
    record_count += other.record_count;
    example_count += other.example_count;
    target_count += other.target_count;
    sequence_count += other.sequence_count;
    is_target_count_approximate |= other.is_target_count_approximate;
    truncated_count += other.truncated_count;
    dropped_too_long_count += other.dropped_too_long_count;
    no_target_count += other.no_target_count;
    unsplit_count += other.unsplit_count;
    too_long_count += other.too_long_count;
    max_record_length = std::max(max_record_length, other.max_record_length);
    total_record_length += other.total_record_length;
    return *this;
  }
};

// Returns a dataset's sequences by their index over all epochs. It must not outlive the dataset.
class Sampler {
 public:
  virtual ~Sampler() = default;
  // The caller sets the result's `global_index`.
  virtual PackedSequence get_sequence(int64_t global_index) = 0;
  virtual std::string get_cursor(int64_t /*next_index*/) const { return ""; }
  virtual void restore_cursor(const std::string& /*cursor*/) {}
};

inline std::unique_ptr<Sampler> make_stateless_sampler(
    std::function<PackedSequence(int64_t global_index)> get_sequence) {
  struct StatelessSampler final : Sampler {
    PackedSequence get_sequence(int64_t global_index) override { return callback(global_index); }
    std::function<PackedSequence(int64_t)> callback;
  };
  auto sampler = std::make_unique<StatelessSampler>();
  sampler->callback = std::move(get_sequence);
  return sampler;
}

class SequenceDataset {
 public:
  virtual ~SequenceDataset() = default;
  virtual std::string get_fingerprint() const = 0;
  // Whether the counts are already known. If not, `get_counts` fetches and tokenizes the entire
  // dataset.
  virtual bool has_known_size() const { return true; }
  virtual DatasetCounts get_counts() const = 0;
  // `key` seeds the noise and, with `shuffle`, the order.
  virtual std::unique_ptr<Sampler> make_sampler(RandomKey key, bool shuffle) const = 0;
};

}  // namespace tandem::data
