// Messages between the processes of one run. Every collective is built on `batch_isend_irecv`, so a
// backend implements only that.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

namespace tandem::distributed {

struct Message {
  int peer;  // another rank
  void* data;
  int64_t bytes;        // any size, the same at both ends
  bool on_gpu = false;  // the same at both ends; only runtime/nccl.h supports true
};

// A handle to asynchronous transfers. Their buffers must stay valid until they complete.
class Work {
 public:
  virtual ~Work() = default;
  virtual bool is_completed() = 0;
  virtual void wait() = 0;
};

// Only one thread of each process may use it.
class Transport {
 public:
  virtual ~Transport() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;
  // The number of ranks on this host, including this one.
  virtual int local_size() const = 0;
  virtual int local_rank() const = 0;

  // Between two ranks, messages with the same `tag`, from 0 to 15, are matched in the order in
  // which each side posts them. Transfers overlap with the caller's computation.
  virtual std::unique_ptr<Work> batch_isend_irecv(int tag, const std::vector<Message>& sends,
                                                  const std::vector<Message>& receives) = 0;
};

}  // namespace tandem::distributed
