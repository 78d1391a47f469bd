// Process groups. All ranks of a group must call each collective, in the same order.
#pragma once

#include <string>
#include <vector>

#include "tandem/core/range.h"
#include "tandem/distributed/transport.h"

namespace tandem::distributed {

// Range `part_index` of `part_count` nearly equal contiguous ranges of [0, total). The first ranges
// get the remainder.
Range partition_range(int64_t total, int64_t part_index, int64_t part_count);

class ProcessGroup {
 public:
  // A single-process group.
  ProcessGroup() = default;
  // The `size` ranks of `transport`, `stride` apart, that include this rank. With a null
  // `transport`, the group cannot communicate, and this process is its rank 0.
  ProcessGroup(Transport* transport, int tag, int size, int stride);

  int rank() const { return rank_; }
  int size() const { return size_; }
  bool is_root() const { return rank_ == 0; }

  // The same ranks with another tag, for messages that are ordered independently of this group's.
  ProcessGroup with_secondary_tag() const;

  // Each `Message::peer` is a rank of this group.
  std::unique_ptr<Work> batch_isend_irecv(std::vector<Message> sends,
                                          std::vector<Message> receives) const;

  std::vector<std::string> all_gather(std::string local_value) const;
  // Returns the `local_value` of rank 0.
  std::string broadcast(std::string local_value) const;
  std::vector<int64_t> all_gather(int64_t local_value) const;
  int64_t all_reduce_max(int64_t local_value) const;
  void barrier() const { all_reduce_max(0); }

 private:
  Transport* transport_ = nullptr;
  int tag_ = 0, rank_ = 0, size_ = 1, first_rank_ = 0, stride_ = 1;
};

// Consecutive ranks form a `tensor` group, which has one replica of the model and trains on the
// same sequences. A `data` group has one rank of each `tensor` group, and its ranks have the same
// weights.
struct DeviceMesh {
  DeviceMesh() = default;
  // Throws UserError if `tensor` does not divide the world size. A null `transport` means one
  // process.
  DeviceMesh(Transport* transport, int64_t tensor);
  // A mesh without a transport, for dry runs.
  static DeviceMesh create_fake(int64_t world_size, int64_t tensor_size);

  ProcessGroup world, data, tensor;
  int local_size = 1;  // the number of ranks on this host

 private:
  void create_groups(Transport* transport, int64_t world_size, int64_t tensor_size);
};

}  // namespace tandem::distributed
