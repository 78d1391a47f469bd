#include "tandem/data/cache/pipeline.h"

#include <omp.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <future>
#include <mutex>
#include <queue>
#include <thread>
#include <utility>

#include "tandem/core/strings.h"

namespace tandem::data {
namespace {

// Encodes this rank's batches (every `group.size()`th), prefetching up to `thread_count + 2` of
// them.
class TokenizationPipeline {
 public:
  TokenizationPipeline(TokenizationSource& source, const distributed::ProcessGroup& group,
                       size_t thread_count)
      : source_(source), group_(group), max_queue_size_(thread_count + 2), workers_(thread_count) {
    for (std::jthread& worker : workers_) {
      worker = std::jthread([this](const std::stop_token& stop) { run_worker(stop); });
    }
  }

  // A worker may be blocked by another that only a stop request wakes, so all are stopped before
  // any is joined.
  ~TokenizationPipeline() {
    for (std::jthread& worker : workers_) worker.request_stop();
  }

  // Returns the batches in order, and nullopt after the last. An exception is rethrown in place of
  // the batch that caused it.
  std::optional<TokenizedBatch> next() {
    std::unique_lock lock(queue_mutex_);
    queue_changed_.wait(lock, [&] { return !queue_.empty() || is_finished_; });
    if (queue_.empty()) return std::nullopt;
    std::future<TokenizedBatch> result = std::move(queue_.front());
    queue_.pop();
    queue_changed_.notify_all();
    lock.unlock();
    return result.get();
  }

 private:
  using Clock = std::chrono::steady_clock;
  using Task = std::packaged_task<TokenizedBatch()>;

  void run_worker(const std::stop_token& stop) {
    while (auto task = take_task(stop)) (*task)();
  }

  std::optional<Task> take_task(const std::stop_token& stop) {
    const std::scoped_lock read_lock(read_mutex_);
    std::unique_lock lock(queue_mutex_);
    queue_changed_.wait(lock, stop,
                        [&] { return queue_.size() < max_queue_size_ || is_finished_; });
    if (is_finished_ || stop.stop_requested()) return std::nullopt;
    lock.unlock();

    std::optional<Task> task;
    bool is_last = true;
    try {
      if (auto batch = read_local_batch()) {
        task.emplace([encode = std::move(batch->encode)] {
          TokenizedBatch encoded;
          encode(encoded);
          return encoded;
        });
        is_last = false;
      }
    } catch (...) {
      task.emplace([error = std::current_exception()]() -> TokenizedBatch {
        std::rethrow_exception(error);
      });
    }

    lock.lock();
    if (task) queue_.push(task->get_future());
    is_finished_ = is_last;
    queue_changed_.notify_all();
    return task;
  }

  std::optional<TokenizationSource::TextBatch> read_local_batch() {
    while (auto batch = source_.next()) {
      byte_count_ += static_cast<int64_t>(batch->byte_count);
      if (group_.rank() == 0 && Clock::now() - last_log_time_ > std::chrono::seconds(10)) {
        last_log_time_ = Clock::now();
        spdlog::info("Tokenized {} of text; {} more files to go", format_bytes(byte_count_),
                     format_integer(source_.get_remaining_file_count()));
      }
      if (batch_count_++ % group_.size() == group_.rank()) return batch;
    }
    return std::nullopt;
  }

  TokenizationSource& source_;
  const distributed::ProcessGroup& group_;
  const size_t max_queue_size_;

  std::mutex read_mutex_;
  int64_t batch_count_ = 0, byte_count_ = 0;
  Clock::time_point last_log_time_ = Clock::now();

  std::mutex queue_mutex_;
  std::condition_variable_any queue_changed_;
  std::queue<std::future<TokenizedBatch>> queue_;
  bool is_finished_ = false;

  // Declared last, so that the threads are joined before the members that they use are destroyed.
  std::vector<std::jthread> workers_;
};

// Layout: the number of document ends, the ends, and the ids, in native byte order as in the token
// store.
std::string serialize_batch(const TokenizedBatch& encoded) {
  std::string bytes;
  const auto append_values = [&](const auto* values, size_t count) {
    bytes.append(reinterpret_cast<const char*>(values), count * sizeof *values);
  };
  const size_t end_count = encoded.document_ends.size();
  append_values(&end_count, 1);
  append_values(encoded.document_ends.data(), end_count);
  append_values(encoded.ids.data(), encoded.ids.size());
  return bytes;
}

TokenizedBatch deserialize_batch(std::string_view bytes) {
  const auto read_values = [&](auto* values, size_t count) {
    bytes.remove_prefix(bytes.copy(reinterpret_cast<char*>(values), count * sizeof *values));
  };
  size_t end_count = 0;
  read_values(&end_count, 1);
  TokenizedBatch encoded;
  encoded.document_ends.resize(end_count);
  read_values(encoded.document_ends.data(), end_count);
  encoded.ids.resize(bytes.size() / sizeof(int32_t));
  read_values(encoded.ids.data(), encoded.ids.size());
  return encoded;
}

}  // namespace

void encode_all(TokenizationSource& source, const distributed::ProcessGroup& group,
                TokenStoreWriter* writer) {
  TokenizationPipeline pipeline(source, group, omp_get_max_threads());
  // Each iteration gathers one batch per rank. In the last one no rank has a batch, so all have
  // read to the end.
  for (bool has_more = true; has_more;) {
    const std::optional<TokenizedBatch> local_batch = pipeline.next();
    const auto gathered_batches = distributed::all_gather_checked(
        group, local_batch && group.size() > 1 ? serialize_batch(*local_batch) : "");
    has_more = local_batch || std::ranges::any_of(gathered_batches,
                                                  [](const auto& bytes) { return !bytes.empty(); });
    for (int rank = 0; writer != nullptr && rank < group.size(); ++rank) {
      if (rank == group.rank() && local_batch) {
        writer->append(local_batch->ids, local_batch->document_ends);
      } else if (!gathered_batches[rank].empty()) {
        const TokenizedBatch encoded = deserialize_batch(gathered_batches[rank]);
        writer->append(encoded.ids, encoded.document_ends);
      }
    }
  }
}

}  // namespace tandem::data
