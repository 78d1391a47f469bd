// The transport over Open MPI. Nothing else includes MPI's header.
#pragma once

#include <optional>
#include <stdexcept>
#include <string>

#include "tandem/distributed/transport.h"

namespace tandem::distributed {

// A send or receive failed, most likely because the peer has died.
class TransportError : public std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A Transport with the control messages and host information that Watchdog and Job need.
class Network : public Transport {
 public:
  // A short out-of-band message. Sending and polling are thread-safe and non-blocking.
  struct ControlMessage {
    int peer;
    std::string text;
  };
  virtual void send_control_message(ControlMessage message) = 0;
  virtual std::optional<ControlMessage> poll_control_message() = 0;

  // The number of control messages and message chunks received from `peer`.
  virtual int64_t get_received_count(int peer) = 0;

  virtual const std::string& host(int rank) const = 0;
  // The CPUs that each rank of this host could run on when it joined.
  virtual const std::vector<std::vector<int>>& local_cpus() const = 0;

  // Collective and blocking: the last call of every rank, once all transfers are complete.
  virtual void close() = 0;
};

// Joins the launcher's job. Call at most once per process.
std::unique_ptr<Network> connect_network();

}  // namespace tandem::distributed
