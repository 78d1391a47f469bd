#pragma once

#include "tandem/swarm/transport/address_book.h"
#include "tandem/swarm/transport/links.h"
#include "tandem/swarm/transport/queue.h"

namespace tandem::swarm {

struct NetworkConfig {
  Credentials credentials;
  std::string listen, announce;  // both empty for an outbound-only peer
  AddressBook address_book;
  double timeout = 8;  // seconds
};

// Exchanges messages between admitted peers, which also gossip addresses and revocations.
// Thread-safe; no call waits for another peer.
class Network {
 public:
  struct Event {
    enum Kind { kPeerConnected, kPeerDisconnected, kMessage, kWakeUp } kind;
    PeerId peer = 0;
    std::optional<Message> message;
  };

  explicit Network(const NetworkConfig& config);
  ~Network();

  const Keyring& keyring() const { return keyring_; }
  void send(PeerId to, std::shared_ptr<const Message> message);
  std::optional<Event> poll_event(std::chrono::milliseconds timeout) {
    return events_.pop(timeout);
  }
  // Makes `poll_event` return.
  void wake() { events_.push({Event::kWakeUp}, 0, /*is_urgent=*/true); }

  // Returns the peers that have sent a sealed message and are still reachable.
  std::vector<PeerId> get_peers() const;
  AddressBook get_address_book() const {
    return {links_->get_addresses(false), keyring_.get_revocations()};
  }
  // Whether some peer has reported all the revocations that this peer knows.
  bool are_revocations_acknowledged() const { return are_revocations_acknowledged_; }
  int64_t bytes_sent() const { return bytes_sent_; }

 private:
  // A null message represents a handshake and gossip.
  using Outgoing = std::shared_ptr<const Message>;
  struct Sender {
    BoundedQueue<Outgoing> queue{4096};
    bool is_confirmed = false;
    std::jthread thread;
  };
  struct Gossip;

  void on_frame(std::string frame);
  void on_gossip(PeerId from, const Gossip& gossip);
  void on_reachability_change(PeerId peer, bool is_present);
  void run_send_loop(const std::stop_token& stop, PeerId to, Sender& sender);
  void run_maintenance(const std::stop_token& stop);

  Keyring keyring_;
  std::string announce_;
  // Shorter than the protocol's peer timeout, so that another path is tried before the peer is
  // dropped.
  double timeout_seconds_;
  BoundedQueue<Event> events_{int64_t{1} << 30};
  std::atomic<int64_t> bytes_sent_ = 0;
  std::atomic<bool> are_revocations_acknowledged_ = false;
  mutable std::mutex mutex_;
  bool is_closing_ = false;
  std::map<PeerId, std::unique_ptr<Sender>> senders_;
  std::vector<std::unique_ptr<Sender>> retired_;
  std::optional<Links> links_;
  std::jthread maintenance_thread_;
};

}  // namespace tandem::swarm
