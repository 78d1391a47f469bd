#include "tandem/swarm/transport/node_runner.h"

#include <spdlog/spdlog.h>

#include "tandem/core/error.h"
#include "tandem/core/strings.h"
#include "tandem/swarm/protocol/wire.h"

namespace tandem::swarm {
namespace {

using namespace std::chrono_literals;

Time get_monotonic_time() {
  return std::chrono::duration<Time>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

NetworkConfig add_cached_addresses(NetworkConfig config, const std::string& swarm_id) {
  config.address_book.merge(load_address_book(swarm_id));
  return config;
}

Node::Config complete_node_config(Node::Config node_config, const NetworkConfig& config,
                                  const Network& network) {
  validate_membership(network.keyring());
  node_config.id = network.keyring().id();
  node_config.name = network.keyring().subject().name;
  node_config.is_outbound_only = config.listen.empty();
  // Peers that have later rounds may be outbound-only, and retry every half of the timeout.
  const bool is_resuming = node_config.head && node_config.head->round > 0;
  const bool knows_peers = !network.get_address_book().addresses.empty();
  node_config.election_delay = is_resuming ? config.timeout : knows_peers ? config.timeout / 2 : 0;
  return node_config;
}

}  // namespace

void validate_membership(const Keyring& keyring) {
  const CertificateSubject& subject = keyring.subject();
  if (keyring.is_revoked(subject.name)) {
    throw UserError("the administrator has revoked the invitation of {}", subject.name);
  }
  if (subject.is_expired()) {
    throw UserError(
        "the invitation of {} has expired; get a new one, and the run resumes from here",
        subject.name);
  }
}

NodeRunner::NodeRunner(std::string swarm_id, const NetworkConfig& config, SwarmConfig swarm_config,
                       Node::Config node_config)
    : swarm_id_(std::move(swarm_id)),
      network_(add_cached_addresses(config, swarm_id_)),
      isolated_since_(get_monotonic_time()),
      node_(std::move(swarm_config), complete_node_config(std::move(node_config), config, network_),
            *this, get_monotonic_time()),
      thread_([this](const std::stop_token& stop) { run(stop); }) {}

NodeRunner::~NodeRunner() {
  thread_.request_stop();
  network_.wake();
}

void NodeRunner::log_info(const std::string& line) { spdlog::info("swarm   {}", line); }

void NodeRunner::handle_event(const Network::Event& event) {
  if (event.kind == Network::Event::kPeerConnected) node_.send_status(event.peer);
  if (event.kind == Network::Event::kPeerDisconnected) node_.remove_peer(event.peer);
  if (event.message && network_.keyring().is_admitted(event.peer)) {
    node_.receive(event.peer, *event.message, get_monotonic_time());
    if (const auto member = node_.members().find(event.peer); member != node_.members().end()) {
      const PeerStatus& status = member->second.status;
      if (status.role == Role::kAuxiliary) last_seen_rounds_[status.name] = INT64_MAX;
      if (status.head) last_seen_rounds_[status.name] = status.head->round;
    }
  }
}

void NodeRunner::run(const std::stop_token& stop) try {
  Time next_check_time = 0;
  for (bool has_pending_messages = false; !stop.stop_requested();) {
    auto event = network_.poll_event(has_pending_messages ? 0ms : 50ms);
    {
      const std::scoped_lock lock(mutex_);
      for (const Time start = get_monotonic_time(); event;) {
        handle_event(*event);
        event = get_monotonic_time() - start < 0.002 ? network_.poll_event(0ms) : std::nullopt;
      }
      node_.advance(get_monotonic_time());
      has_pending_messages = node_.has_pending_messages();
    }
    advanced_.notify_all();
    if (get_monotonic_time() < next_check_time) continue;
    next_check_time = get_monotonic_time() + kHeartbeatInterval;
    check_peers();
  }
} catch (...) {
  const std::scoped_lock lock(mutex_);
  failure_ = std::current_exception();
}

void NodeRunner::check_peers() {
  const AddressBook address_book = network_.get_address_book();
  if (std::string encoded = wire::encode(address_book); encoded != saved_address_book_) {
    save_address_book(swarm_id_, address_book);
    saved_address_book_ = std::move(encoded);
  }
  validate_membership(network_.keyring());

  const std::vector<PeerId> peers = network_.get_peers();
  const std::scoped_lock lock(mutex_);
  for (const PeerId peer : peers) {
    if (!node_.members().contains(peer)) node_.send_status(peer);
  }
  constexpr Time kFirstWarningDelay = 15, kWarningInterval = 600;
  if (!peers.empty()) isolated_since_ = get_monotonic_time();
  if (address_book.addresses.empty() || get_monotonic_time() - isolated_since_ < kFirstWarningDelay)
    return;
  isolated_since_ = get_monotonic_time() + kWarningInterval;
  spdlog::warn(
      "no peer responds at {}; still trying. To use any other live peer, set swarm.peers=HOST:PORT",
      join(address_book.addresses));
}

std::optional<Task> NodeRunner::take_task() {
  std::unique_lock lock(mutex_);
  std::optional<Task> task;
  advanced_.wait_for(lock, 100ms, [&] {
    if (failure_) std::rethrow_exception(failure_);
    task = node_.take_task(get_monotonic_time());
    return task || node_.is_done();
  });
  return task;
}

void NodeRunner::finish_task(const Task& task, TaskResult result) {
  const std::scoped_lock lock(mutex_);
  node_.finish_task(task, std::move(result), get_monotonic_time());
  network_.wake();
}

bool NodeRunner::is_done() const {
  const std::scoped_lock lock(mutex_);
  return node_.is_done();
}

int64_t NodeRunner::get_last_seen_round(const std::string& name) const {
  const std::scoped_lock lock(mutex_);
  const auto found = last_seen_rounds_.find(name);
  return found == last_seen_rounds_.end() ? -1 : found->second;
}

std::vector<PeerStatus> NodeRunner::get_members() const {
  const std::scoped_lock lock(mutex_);
  std::vector<PeerStatus> statuses;
  for (const auto& [peer, member] : node_.members()) statuses.push_back(member.status);
  return statuses;
}

}  // namespace tandem::swarm
