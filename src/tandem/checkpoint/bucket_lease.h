// Exclusive use of a prefix in a bucket. The owner rewrites a lock object every few seconds.
#pragma once

#include <mutex>
#include <optional>
#include <string>
#include <thread>

#include "tandem/io/storage/bucket.h"

namespace tandem::checkpoint {

class BucketLease {
 public:
  explicit BucketLease(io::Bucket bucket) : bucket_(std::move(bucket)) {}
  BucketLease(const BucketLease&) = delete;
  BucketLease& operator=(const BucketLease&) = delete;
  ~BucketLease();

  // Throws UserError if a live run owns the prefix. If a run was killed on another host, waits for
  // its lease to expire. Writes nothing.
  void wait_until_available();
  void acquire();
  // Throws if another run has taken the prefix, as it may while this one is suspended or offline.
  void verify_ownership() const;

 private:
  bool is_owner() const;
  void write_lock_object(bool released);

  io::Bucket bucket_;
  std::string token_;
  int64_t renewal_count_ = 0;
  std::optional<std::string> expired_lock_;
  // A read that overlaps a write of the same object can fail.
  mutable std::mutex mutex_;
  std::jthread renewal_thread_;
};

}  // namespace tandem::checkpoint
