// Point-to-point and collective communication of tensors.
#pragma once

#include <ATen/core/Tensor.h>

#include <deque>

#include "tandem/distributed/process_group.h"

namespace tandem::ops {

using at::Tensor;
using distributed::ProcessGroup;

// A batch of point-to-point operations. Sends and receives between two ranks are matched in the
// order in which they were added. Tensors may have any strides, and a rank may send to itself
// before it receives.
class P2pBatch {
 public:
  explicit P2pBatch(ProcessGroup group) : group_(group) {}

  void send(int peer, const Tensor& values);
  // The sender's values must have the shape of `destination`, and the dtype `sent_type` if it is
  // set.
  void receive(int peer, const Tensor& destination,
               std::optional<c10::ScalarType> sent_type = std::nullopt);
  // Sends `values` to every other rank if this is `root`, and otherwise receives them.
  void broadcast(int root, const Tensor& values);

  void start();
  bool is_done() const { return work_ == nullptr || work_->is_completed(); }
  // Calls `start` if necessary. Received tensors are valid, and sent ones may be modified, only
  // after this returns.
  void wait();

 private:
  ProcessGroup group_;
  std::vector<distributed::Message> sends_, receives_;
  std::vector<Tensor> buffers_;
  std::deque<Tensor> self_sends_;
  std::vector<std::pair<Tensor, Tensor>> copies_;  // to, from
  std::unique_ptr<distributed::Work> work_;
};

// The sum over `group`, in rank order and in at least float32. The result is bitwise identical on
// all ranks, and is detached from autograd.
Tensor all_reduce(const Tensor& values, const ProcessGroup& group);

// Megatron's f and g operators, for a layer whose weight is sharded across `group`. The first is
// the identity, and all-reduces the gradient. The second all-reduces `x`, and passes the gradient
// through.
Tensor copy_to_tensor_parallel_region(const Tensor& x, const ProcessGroup& group);
Tensor reduce_from_tensor_parallel_region(const Tensor& x, const ProcessGroup& group);

}  // namespace tandem::ops
