// Encrypted, authenticated and replay-protected messages between two parties: X25519 and
// AES-256-GCM.
#pragma once

#include <atomic>
#include <bitset>
#include <functional>
#include <memory>
#include <mutex>

#include "tandem/swarm/protocol/bytes.h"

namespace tandem::swarm {

// Thread-safe.
class Channel {
 public:
  struct Secret {
    static Secret generate();
    Digest compute_public_key() const;

    Digest bytes;
  };
  // Null if `remote_key` is invalid.
  static std::unique_ptr<Channel> create(const Secret& local_secret, const Digest& remote_key);

  // Returns `header` in cleartext, followed by the encryption of what `write` appends.
  std::string seal(std::string header, const std::function<void(std::string&)>& write);
  // Null if `frame` is forged, corrupt, replayed or older than the replay window.
  Blob open(std::string frame, size_t header_size);

 private:
  static constexpr size_t kReplayWindowSize = 4096;

  bool accept_counter(uint64_t counter);

  Digest send_key_, receive_key_;
  std::atomic<uint64_t> send_counter_;
  std::mutex mutex_;
  uint64_t max_received_counter_ = 0;
  std::bitset<kReplayWindowSize> seen_;  // bit i: `max_received_counter_ - i`
};

}  // namespace tandem::swarm
