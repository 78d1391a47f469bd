#include "tandem/distributed/process_group.h"

#include <algorithm>

#include "tandem/core/error.h"

namespace tandem::distributed {
namespace {

constexpr int kWorldTag = 0, kDataTag = 1, kTensorTag = 2, kTagCount = 3;

// Sends `get_message(this rank)` to every other rank, and receives each rank's into
// `get_message(rank)`.
template <typename GetMessage>
void all_gather_messages(const ProcessGroup& group, const GetMessage& get_message) {
  std::vector<Message> sends, receives;
  for (int peer = 0; peer < group.size(); ++peer) {
    if (peer == group.rank()) continue;
    sends.push_back(get_message(group.rank()));
    sends.back().peer = peer;
    receives.push_back(get_message(peer));
  }
  if (group.size() > 1) group.batch_isend_irecv(sends, receives)->wait();
}

}  // namespace

Range partition_range(int64_t total, int64_t part_index, int64_t part_count) {
  const auto get_start = [&](int64_t i) {
    return total / part_count * i + std::min(i, total % part_count);
  };
  return {get_start(part_index), get_start(part_index + 1)};
}

ProcessGroup::ProcessGroup(Transport* transport, int tag, int size, int stride)
    : transport_(transport), tag_(tag), size_(size), stride_(stride) {
  if (transport == nullptr) return;
  rank_ = transport->rank() / stride % size;
  first_rank_ = transport->rank() - rank_ * stride;
}

ProcessGroup ProcessGroup::with_secondary_tag() const {
  ProcessGroup other = *this;
  other.tag_ += kTagCount;
  return other;
}

std::unique_ptr<Work> ProcessGroup::batch_isend_irecv(std::vector<Message> sends,
                                                      std::vector<Message> receives) const {
  for (auto* messages : {&sends, &receives}) {
    for (Message& message : *messages) message.peer = first_rank_ + message.peer * stride_;
  }
  return transport_->batch_isend_irecv(tag_, sends, receives);
}

std::vector<int64_t> ProcessGroup::all_gather(int64_t local_value) const {
  std::vector<int64_t> gathered(size_, local_value);
  all_gather_messages(
      *this, [&](int rank) { return Message{rank, &gathered[rank], sizeof(local_value)}; });
  return gathered;
}

int64_t ProcessGroup::all_reduce_max(int64_t local_value) const {
  return std::ranges::max(all_gather(local_value));
}

std::vector<std::string> ProcessGroup::all_gather(std::string local_value) const {
  std::vector<std::string> gathered;
  gathered.reserve(size_);
  for (const int64_t size : all_gather(std::ssize(local_value))) gathered.emplace_back(size, '\0');
  gathered[rank_] = std::move(local_value);
  all_gather_messages(*this, [&](int rank) {
    return Message{rank, gathered[rank].data(), std::ssize(gathered[rank])};
  });
  return gathered;
}

std::string ProcessGroup::broadcast(std::string local_value) const {
  return all_gather(is_root() ? std::move(local_value) : std::string())[0];
}

DeviceMesh::DeviceMesh(Transport* transport, int64_t tensor) {
  create_groups(transport, transport != nullptr ? transport->size() : 1, tensor);
  if (transport != nullptr) local_size = transport->local_size();
}

DeviceMesh DeviceMesh::create_fake(int64_t world_size, int64_t tensor_size) {
  DeviceMesh mesh;
  mesh.create_groups(nullptr, world_size, tensor_size);
  return mesh;
}

void DeviceMesh::create_groups(Transport* transport, int64_t world_size, int64_t tensor_size) {
  if (world_size % tensor_size != 0) {
    throw UserError(
        "parallel.tensor is {0}, which does not divide the number of ranks, {1}; set "
        "parallel.processes to a multiple of {0}",
        tensor_size, world_size);
  }
  world = ProcessGroup(transport, kWorldTag, world_size, 1);
  data = ProcessGroup(transport, kDataTag, world_size / tensor_size, tensor_size);
  tensor = ProcessGroup(transport, kTensorTag, tensor_size, 1);
}

}  // namespace tandem::distributed
