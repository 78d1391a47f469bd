#pragma once

#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "tandem/models/batch.h"

namespace tandem::train {

// A GPU finishes a small micro-batch faster than the host can launch its kernels. So the forward
// and backward pass of a recurring shape is captured as a CUDA graph, and later batches are copied
// into the graph's input tensors.
class CudaGraphRunner {
 public:
  using ForwardBackward = std::function<at::Tensor(const models::Batch&)>;

  // Returns `forward_backward(batch)`, which is valid until the next call. Besides the batch's
  // tensors and memory at fixed addresses, `forward_backward` may depend only on `variant`.
  at::Tensor run(const models::Batch& batch, int64_t variant,
                 const ForwardBackward& forward_backward);

  int64_t get_capture_count() const { return capture_count_; }
  int64_t get_replay_count() const { return replay_count_; }

 private:
  struct Entry {
    bool is_capturable = false;  // an eager pass of this shape used no value from the host
    std::optional<models::Batch> batch;
    at::Tensor result;
    std::function<void()> launch;
  };

  std::map<std::vector<int64_t>, Entry> entries_;
  int64_t capture_count_ = 0, replay_count_ = 0;
};

}  // namespace tandem::train
