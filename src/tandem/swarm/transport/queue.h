#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>

namespace tandem::swarm {

// A thread-safe queue. It drops pushed items that exceed its capacity, as a congested network
// would.
template <typename T>
class BoundedQueue {
 public:
  explicit BoundedQueue(int64_t capacity) : remaining_capacity_(capacity) {}

  // Urgent items are popped before the others.
  void push(T item, int64_t cost, bool is_urgent = false) {
    const std::scoped_lock lock(mutex_);
    if (cost > remaining_capacity_) return;
    remaining_capacity_ -= cost;
    (is_urgent ? urgent_ : normal_).emplace_back(std::move(item), cost);
    not_empty_.notify_one();
  }

  std::optional<T> pop(std::chrono::milliseconds timeout, const std::stop_token& stop = {}) {
    std::unique_lock lock(mutex_);
    const auto has_items = [&] { return !urgent_.empty() || !normal_.empty(); };
    if (!has_items() &&
        (timeout.count() == 0 || !not_empty_.wait_for(lock, stop, timeout, has_items))) {
      return std::nullopt;
    }
    auto& items = urgent_.empty() ? normal_ : urgent_;
    auto [item, cost] = std::move(items.front());
    items.pop_front();
    remaining_capacity_ += cost;
    return std::move(item);
  }

 private:
  std::mutex mutex_;
  std::condition_variable_any not_empty_;
  std::deque<std::pair<T, int64_t>> urgent_, normal_;
  int64_t remaining_capacity_;
};

}  // namespace tandem::swarm
