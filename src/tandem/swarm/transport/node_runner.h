#pragma once

#include "tandem/swarm/protocol/node.h"
#include "tandem/swarm/transport/network.h"

namespace tandem::swarm {

// Runs a Node on the real network and clock, in its own thread. Only the thread that owns the
// weights may call the public methods.
class NodeRunner : private Outbox {
 public:
  // Sets the id, the name and the connectivity fields of `node_config`.
  NodeRunner(std::string swarm_id, const NetworkConfig& config, SwarmConfig swarm_config,
             Node::Config node_config);
  ~NodeRunner() override;

  // Waits up to 100 ms for a task. Throws if this peer is revoked or has expired, or the node has
  // failed.
  std::optional<Task> take_task();
  void finish_task(const Task& task, TaskResult result);

  bool is_done() const;
  std::vector<PeerStatus> get_members() const;
  // The last round that a peer of this name was seen to have, even if it has left; or -1. An
  // auxiliary peer needs no round, and counts as having all.
  int64_t get_last_seen_round(const std::string& name) const;
  int64_t bytes_sent() const { return network_.bytes_sent(); }

 private:
  void send(PeerId to, std::shared_ptr<const Message> message) override {
    network_.send(to, std::move(message));
  }
  void log_info(const std::string& line) override;
  void run(const std::stop_token& stop);
  void handle_event(const Network::Event& event);
  void check_peers();

  std::string swarm_id_;
  Network network_;
  Time isolated_since_;
  std::string saved_address_book_;
  std::map<std::string, int64_t> last_seen_rounds_;
  mutable std::mutex mutex_;
  std::condition_variable advanced_;
  std::exception_ptr failure_;
  Node node_;
  std::jthread thread_;
};

// Throws UserError if the certificate of `keyring` is revoked or has expired.
void validate_membership(const Keyring& keyring);

}  // namespace tandem::swarm
