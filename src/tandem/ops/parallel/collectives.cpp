#include "tandem/ops/parallel/collectives.h"

#include "tandem/ops/autograd.h"

namespace tandem::ops {
namespace {

// Reduce-scatter: sends get_part(peer) to each peer, and returns the sum of the parts that this
// rank receives.
template <typename GetPart>
Tensor sum_parts(const ProcessGroup& group, const GetPart& get_part) {
  const Tensor local_part = get_part(group.rank());
  const Tensor parts = local_part.new_empty({group.size(), local_part.numel()});
  P2pBatch batch(group);
  for (int peer = 0; peer < group.size(); ++peer) {
    batch.send(peer, get_part(peer));
    batch.receive(peer, parts[peer]);
  }
  batch.wait();
  const Tensor sum = local_part.element_size() == 2 ? parts[0].to(at::kFloat) : parts[0];
  for (int peer = 1; peer < group.size(); ++peer) sum.add_(parts[peer]);
  return sum.to(local_part.scalar_type());
}

}  // namespace

void P2pBatch::send(int peer, const Tensor& values) {
  if (peer == group_.rank()) return self_sends_.push_back(values);
  const Tensor& dense = buffers_.emplace_back(values.contiguous());
  sends_.push_back({peer, dense.data_ptr(), static_cast<int64_t>(dense.nbytes()), dense.is_cuda()});
}

void P2pBatch::receive(int peer, const Tensor& destination,
                       std::optional<c10::ScalarType> sent_type) {
  if (peer == group_.rank()) {
    copies_.emplace_back(destination, self_sends_.at(0).reshape(destination.sizes()));
    return self_sends_.pop_front();
  }
  const c10::ScalarType type = sent_type.value_or(destination.scalar_type());
  const bool direct = destination.is_contiguous() && type == destination.scalar_type();
  const Tensor& dense = buffers_.emplace_back(
      direct ? destination : destination.new_empty(destination.sizes(), type));
  if (!direct) copies_.emplace_back(destination, dense);
  receives_.push_back(
      {peer, dense.data_ptr(), static_cast<int64_t>(dense.nbytes()), dense.is_cuda()});
}

void P2pBatch::broadcast(int root, const Tensor& values) {
  if (root != group_.rank()) return receive(root, values);
  for (int peer = 0; peer < group_.size(); ++peer) {
    if (peer != root) send(peer, values);
  }
}

void P2pBatch::start() {
  if (sends_.empty() && receives_.empty()) return;
  work_ = group_.batch_isend_irecv(std::exchange(sends_, {}), std::exchange(receives_, {}));
}

void P2pBatch::wait() {
  start();
  if (work_ != nullptr) std::exchange(work_, nullptr)->wait();
  for (const auto& [to, from] : std::exchange(copies_, {})) to.copy_(from);
  buffers_.clear();
}

Tensor all_reduce(const Tensor& values, const ProcessGroup& group) {
  if (group.size() == 1) return values.detach();
  Tensor flat = values.detach().reshape(-1);
  // One round is faster than two when it adds little traffic.
  constexpr int64_t kMaxSingleRoundSize = 4096;
  if (group.size() == 2 || flat.numel() <= kMaxSingleRoundSize) {
    return sum_parts(group, [&](int /*peer*/) { return flat; }).view(values.sizes());
  }
  const auto get_shard = [&](const Tensor& full_tensor, int rank) {
    const auto [begin, end] = distributed::partition_range(full_tensor.numel(), rank, group.size());
    return full_tensor.slice(0, begin, end);
  };
  const Tensor sum = flat.new_empty(flat.sizes());
  get_shard(sum, group.rank()).copy_(sum_parts(group, [&](int peer) {
    return get_shard(flat, peer);
  }));
  P2pBatch batch(group);
  for (int rank = 0; rank < group.size(); ++rank) batch.broadcast(rank, get_shard(sum, rank));
  batch.wait();
  return sum.view(values.sizes());
}

Tensor copy_to_tensor_parallel_region(const Tensor& x, const ProcessGroup& group) {
  if (group.size() == 1) return x;
  return make_autograd_node(
      {x}, {x}, {}, [group](const Tensors& d) { return Tensors{all_reduce(d[0], group)}; })[0];
}

Tensor reduce_from_tensor_parallel_region(const Tensor& x, const ProcessGroup& group) {
  if (group.size() == 1) return x;
  return make_autograd_node({x}, {all_reduce(x, group)}, {}, [](const Tensors& d) { return d; })[0];
}

}  // namespace tandem::ops
