#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "tandem/core/random.h"
#include "tandem/data/sampling/dataset.h"

namespace tandem::data {

// The infinite stream of training sequences over all epochs. A sequence depends only on the
// dataset, the key and its global index. Not thread-safe.
class SequenceIterator {
 public:
  SequenceIterator(const Dataset& dataset, RandomKey key, bool shuffle)
      : state_(std::make_unique<State>(dataset.sequences(),
                                       dataset.sequences()->make_sampler(key, shuffle))) {}

  // If the dataset's size is known, the cost does not depend on `global_index`.
  PackedSequence get_sequence(int64_t global_index) {
    PackedSequence sequence = state_->sampler->get_sequence(global_index);
    sequence.global_index = global_index;
    return sequence;
  }

  // A short string to store in a checkpoint; empty if the dataset's size is known. After restoring
  // it, a new iterator does not fetch the files before `next_index`. It changes no sequence, and
  // the cursor of another dataset, length or key is ignored.
  std::string get_cursor(int64_t next_index) const {
    return state_->sampler->get_cursor(next_index);
  }
  void restore_cursor(const std::string& cursor) { state_->sampler->restore_cursor(cursor); }

 private:
  // One allocation, so that even an assignment destroys the sampler before its dataset.
  struct State {
    std::shared_ptr<const SequenceDataset> dataset;
    std::unique_ptr<Sampler> sampler;
  };
  std::unique_ptr<State> state_;
};

}  // namespace tandem::data
