#include "tandem/data/sampling/streaming_dataset.h"

#include <omp.h>
#include <spdlog/spdlog.h>

#include <map>
#include <mutex>
#include <sstream>
#include <thread>

#include "tandem/core/error.h"
#include "tandem/data/sampling/permutation.h"
#include "tandem/io/hash.h"

namespace tandem::data {
namespace {

class StreamingDataset final : public SequenceDataset {
 public:
  StreamingDataset(std::vector<Shard> shards, int64_t length, std::string location)
      : shards_(std::move(shards)), length_(length), location_(std::move(location)) {}

  std::string get_fingerprint() const override {
    io::Hash hash;
    for (const Shard& shard : shards_) hash.add(shard.identity).add("\n");
    return hash.to_hex();
  }

  bool has_known_size() const override { return false; }

  DatasetCounts get_counts() const override {
    const std::scoped_lock lock(mutex_);
    if (counts_.sequence_count > 0) return counts_;
    spdlog::info("{}: preparing all of its files, to count their sequences", location_);
    DatasetCounts total_counts;
    for (int64_t shard_index = 0; shard_index < get_shard_count(); ++shard_index)
      total_counts += open_shard(shard_index, {})->get_counts();
    if (total_counts.sequence_count == 0) throw_empty_dataset();
    return counts_ = total_counts;
  }

  std::unique_ptr<Sampler> make_sampler(RandomKey key, bool shuffle) const override;

  int64_t get_shard_count() const { return std::ssize(shards_); }
  int64_t length() const { return length_; }
  const std::string& location() const { return location_; }
  std::shared_ptr<const SequenceDataset> open_shard(int64_t shard_index,
                                                    const std::stop_token& stop) const {
    return shards_[shard_index].open(length_, stop);
  }
  [[noreturn]] void throw_empty_dataset() const {
    throw UserError("{}: there is nothing to predict in any of its files; use other files",
                    location_);
  }

 private:
  std::vector<Shard> shards_;
  int64_t length_;
  std::string location_;
  mutable std::mutex mutex_;
  mutable DatasetCounts counts_;
};

// A pass reads one shard in one epoch. Passes are numbered over all epochs.
class StreamingSampler final : public Sampler {
 public:
  StreamingSampler(const StreamingDataset& dataset, RandomKey key, bool shuffle)
      : dataset_(dataset),
        key_(key),
        shuffle_(shuffle),
        cursor_tag_(io::Hash()
                        .add(std::format("{} {} {} {}", dataset.get_fingerprint(), dataset.length(),
                                         key.bits(0), shuffle))
                        .to_hex()) {}

  PackedSequence get_sequence(int64_t global_index) override {
    for (int64_t empty_pass_count = 0; empty_pass_count < 2 * dataset_.get_shard_count();) {
      const auto [first_index, pass] = find_pass_start(global_index);
      if (pass != current_pass_) open_pass(pass);
      const int64_t sequence_count = shard_dataset_->get_counts().sequence_count;
      pass_starts_[first_index + sequence_count] = pass + 1;
      if (global_index < first_index + sequence_count)
        return shard_sampler_->get_sequence(global_index - first_index);
      empty_pass_count = sequence_count == 0 ? empty_pass_count + 1 : 0;
    }
    dataset_.throw_empty_dataset();
  }

  std::string get_cursor(int64_t next_index) const override {
    const auto [first_index, pass] = find_pass_start(next_index);
    return std::format("{} {} {}", cursor_tag_, first_index, pass);
  }

  void restore_cursor(const std::string& cursor) override {
    std::string cursor_tag;
    int64_t first_index = 0, pass = 0;
    if (std::istringstream(cursor) >> cursor_tag >> first_index >> pass &&
        cursor_tag == cursor_tag_ && pass >= 0) {
      pass_starts_[first_index] = pass;
    }
  }

 private:
  std::pair<int64_t, int64_t> find_pass_start(int64_t global_index) const {
    return *std::prev(pass_starts_.upper_bound(global_index));
  }

  int64_t get_shard_index(int64_t pass) const {
    const int64_t epoch = pass / dataset_.get_shard_count(),
                  slot = pass % dataset_.get_shard_count();
    return shuffle_ ? permute(slot, dataset_.get_shard_count(), key_ / epoch / "shards") : slot;
  }

  void open_pass(int64_t pass) {
    const bool is_prefetched = pass == current_pass_ + 1;
    if (!is_prefetched) prefetch_thread_.request_stop();
    if (prefetch_thread_.joinable()) prefetch_thread_.join();
    std::shared_ptr<const SequenceDataset> shard_dataset =
        std::exchange(prefetched_dataset_, nullptr);
    // If the prefetch failed, this retries once and propagates the error.
    if (!is_prefetched || !shard_dataset)
      shard_dataset = dataset_.open_shard(get_shard_index(pass), {});
    shard_sampler_ = shard_dataset->make_sampler(key_ / "turns" / pass, shuffle_);
    shard_dataset_ = std::move(shard_dataset);
    current_pass_ = pass;
    prefetch_thread_ = std::jthread(
        [this, next_shard_index = get_shard_index(pass + 1)](const std::stop_token& stop) {
          // The other cores are training.
          omp_set_num_threads(1);
          try {
            prefetched_dataset_ = dataset_.open_shard(next_shard_index, stop);
          } catch (const std::exception& error) {
            if (stop.stop_requested()) return;
            spdlog::warn(
                "{}: prefetching the next file failed, and will be retried when it is needed: {}",
                dataset_.location(), error.what());
          }
        });
  }

  const StreamingDataset& dataset_;
  RandomKey key_;
  bool shuffle_;
  // Distinguishes this sampler's cursors from those of other samplers.
  std::string cursor_tag_;
  // Maps the global index of a pass's first sequence to the pass, for the passes whose start is
  // known.
  std::map<int64_t, int64_t> pass_starts_ = {{0, 0}};

  int64_t current_pass_ = -1;
  std::shared_ptr<const SequenceDataset> shard_dataset_, prefetched_dataset_;
  std::unique_ptr<Sampler> shard_sampler_;
  // This thread owns `prefetched_dataset_` until it is joined.
  std::jthread prefetch_thread_;
};

std::unique_ptr<Sampler> StreamingDataset::make_sampler(RandomKey key, bool shuffle) const {
  return std::make_unique<StreamingSampler>(*this, key, shuffle);
}

}  // namespace

std::shared_ptr<const SequenceDataset> make_streaming_dataset(std::vector<Shard> shards,
                                                              std::string location,
                                                              int64_t length) {
  return std::make_shared<StreamingDataset>(std::move(shards), length, std::move(location));
}

}  // namespace tandem::data
