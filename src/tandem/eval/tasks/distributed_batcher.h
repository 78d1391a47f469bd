#pragma once

#include "tandem/eval/tasks/task.h"

namespace tandem::eval {

// Buffers a bounded number of items, and shards each buffer across the ranks. Every rank then
// accumulates every result in dataset order, so that no sum depends on the number of ranks.
template <typename Item>
class DistributedBatcher {
 public:
  using Compute = std::function<Json(std::span<const Item>)>;  // returns one result per item
  using Accumulate = std::function<void(const Item&, const Json& result)>;

  DistributedBatcher(const EvalContext& eval_context, Compute compute, Accumulate accumulate)
      : eval_context_(eval_context),
        compute_(std::move(compute)),
        accumulate_(std::move(accumulate)) {}

  // `add` and `flush` return false once evaluation has been stopped.
  bool add(Item item, int64_t token_count) {
    constexpr int64_t kBatchesPerFlush = 8;
    items_.push_back(std::move(item));
    token_count_ += token_count;
    return token_count_ <
               kBatchesPerFlush * eval_context_.max_batch_tokens * eval_context_.group.size() ||
           flush();
  }

  bool flush() {
    is_stopped_ = is_stopped_ || (eval_context_.should_stop && eval_context_.should_stop());
    if (is_stopped_) return false;
    const distributed::ProcessGroup& group = eval_context_.group;
    const Range local_range =
        distributed::partition_range(std::ssize(items_), group.rank(), group.size());
    // Unlike JSON text, CBOR preserves NaN.
    std::string serialized_results;
    Json::to_cbor(compute_(std::span(items_).subspan(local_range.begin, local_range.size())),
                  serialized_results);
    size_t item_index = 0;
    for (const std::string& rank_results : group.all_gather(serialized_results)) {
      for (const Json& result : Json::from_cbor(rank_results))
        accumulate_(items_[item_index++], result);
    }
    items_.clear();
    token_count_ = 0;
    return true;
  }

 private:
  const EvalContext& eval_context_;
  Compute compute_;
  Accumulate accumulate_;
  std::vector<Item> items_;
  int64_t token_count_ = 0;
  bool is_stopped_ = false;
};

}  // namespace tandem::eval
