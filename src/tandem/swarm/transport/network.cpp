#include "tandem/swarm/transport/network.h"

#include <spdlog/spdlog.h>

#include "tandem/swarm/protocol/wire.h"
#include "tandem/swarm/transport/openssl.h"

namespace tandem::swarm {
namespace {

using namespace std::chrono_literals;

// The first byte of a sealed frame's plaintext.
constexpr char kMessagePayload = 'm', kGossipPayload = 'g';

}  // namespace

struct Network::Gossip {
  std::string sender_address;
  AddressBook address_book;
  auto fields() { return std::tie(sender_address, address_book); }
};

Network::Network(const NetworkConfig& config)
    : keyring_(config.credentials),
      announce_(config.announce),
      timeout_seconds_(0.75 * config.timeout) {
  for (const Revocation& revocation : config.address_book.revocations) keyring_.revoke(revocation);
  links_.emplace(keyring_.id(),
                 Session::Settings{.credentials = config.credentials,
                                   .uses_mutual_tls = true,
                                   .timeout_seconds = timeout_seconds_},
                 Links::Handlers{[this](std::string frame) { on_frame(std::move(frame)); },
                                 [this](PeerId peer, bool is_present) {
                                   on_reachability_change(peer, is_present);
                                 }});
  if (!config.listen.empty()) links_->listen(config.listen);
  for (const std::string& address : config.address_book.addresses) {
    if (address != announce_) links_->dial(address);
  }
  maintenance_thread_ =
      std::jthread([this](const std::stop_token& stop) { run_maintenance(stop); });
}

Network::~Network() {
  maintenance_thread_ = {};
  {
    const std::scoped_lock lock(mutex_);
    is_closing_ = true;
    for (auto& [peer, sender] : std::exchange(senders_, {})) retired_.push_back(std::move(sender));
  }
  for (const auto& sender : retired_) sender->thread.request_stop();
  links_->close();
  retired_.clear();
}

void Network::send(PeerId to, Outgoing message) {
  const bool is_urgent = !message || !std::holds_alternative<ChunkResponse>(*message);
  const std::scoped_lock lock(mutex_);
  const auto found = senders_.find(to);
  if (found != senders_.end()) found->second->queue.push(std::move(message), 1, is_urgent);
}

// Each peer has its own sender thread, since a slow peer blocks it.
void Network::on_reachability_change(PeerId peer, bool is_present) {
  const std::scoped_lock lock(mutex_);
  if (is_closing_) return;
  if (is_present) {
    Sender& sender = *(senders_[peer] = std::make_unique<Sender>());
    sender.queue.push(nullptr, 1);
    sender.thread = std::jthread(
        [this, peer, &sender](const std::stop_token& stop) { run_send_loop(stop, peer, sender); });
  } else {
    retired_.push_back(std::move(senders_.extract(peer).mapped()));
    retired_.back()->thread.request_stop();
    events_.push({Event::kPeerDisconnected, peer}, 0);
  }
}

void Network::run_send_loop(const std::stop_token& stop, PeerId to, Sender& sender) {
  const auto send_frame = [&](std::string frame, bool is_urgent) {
    bytes_sent_ += std::ssize(frame);
    if (!frame.empty()) links_->send(to, std::move(frame), is_urgent);
  };
  while (!stop.stop_requested()) {
    const auto outgoing = sender.queue.pop(1h, stop);
    if (!outgoing) continue;
    if (const Outgoing& message = *outgoing) {
      const auto* chunk_response = std::get_if<ChunkResponse>(message.get());
      const auto write = [&](std::string& out) {
        encode_message(*message, out += kMessagePayload);
      };
      send_frame(
          keyring_.seal(to, chunk_response != nullptr ? chunk_response->blob.size() : 0, write),
          chunk_response == nullptr);
    } else {
      const Gossip gossip{announce_, {links_->get_addresses(true), keyring_.get_revocations()}};
      send_frame(keyring_.make_handshake(to), true);
      send_frame(keyring_.seal(
                     to, 0, [&](std::string& out) { wire::write(gossip, out += kGossipPayload); }),
                 true);
    }
  }
}

void Network::on_frame(std::string frame) {
  const auto opened = keyring_.open(std::move(frame));
  if (!opened) return;
  const auto& [from, name, plaintext] = *opened;
  if (!plaintext) return send(from, nullptr);
  if (plaintext.size() == 0) return;
  const Blob body = plaintext.slice(1, plaintext.size());
  try {
    if (plaintext.bytes()[0] == kGossipPayload) return on_gossip(from, wire::decode<Gossip>(body));
    Message message = decode_message(body);
    if (auto* status = std::get_if<PeerStatus>(&message)) status->name = name;
    events_.push({Event::kMessage, from, std::move(message)}, plaintext.size() + 1024);
  } catch (const ParseError& error) {
    spdlog::debug("a message from {} is {}", name, error.what());
  }
}

void Network::on_gossip(PeerId from, const Gossip& gossip) {
  bool has_new_revocation = false;
  for (const Revocation& revocation : gossip.address_book.revocations)
    has_new_revocation |= keyring_.revoke(revocation);
  const size_t revocation_count = keyring_.get_revocations().size();
  if (gossip.address_book.revocations.size() == revocation_count)
    are_revocations_acknowledged_ = true;
  if (gossip.sender_address != announce_) links_->dial(gossip.sender_address, from);
  for (const std::string& address : gossip.address_book.addresses) {
    if (address != announce_) links_->dial(address);
  }

  const std::scoped_lock lock(mutex_);
  for (const auto& [peer, sender] : senders_) {
    const bool is_first_contact = peer == from && !std::exchange(sender->is_confirmed, true);
    if (is_first_contact) events_.push({Event::kPeerConnected, from}, 0);
    if (is_first_contact || has_new_revocation) sender->queue.push(nullptr, 1, /*is_urgent=*/true);
  }
}

// Retries unacknowledged handshakes, and gossips with one random peer.
void Network::run_maintenance(const std::stop_token& stop) {
  for (BoundedQueue<bool> sleep_queue(0); !stop.stop_requested(); sleep_queue.pop(1s, stop)) {
    set_socket_timeouts(timeout_seconds_);
    std::vector<std::unique_ptr<Sender>> finished_senders;  // joined after the lock is released
    const std::scoped_lock lock(mutex_);
    finished_senders.swap(retired_);
    size_t gossip_index = generate_secure_random() % std::max<size_t>(1, senders_.size());
    for (const auto& [peer, sender] : senders_) {
      if (!keyring_.is_admitted(peer) && std::exchange(sender->is_confirmed, false)) {
        events_.push({Event::kPeerDisconnected, peer}, 0);
      }
      if (gossip_index-- == 0 || !sender->is_confirmed)
        sender->queue.push(nullptr, 1, /*is_urgent=*/true);
    }
  }
}

std::vector<PeerId> Network::get_peers() const {
  const std::scoped_lock lock(mutex_);
  std::vector<PeerId> result;
  for (const auto& [peer, sender] : senders_) {
    if (sender->is_confirmed) result.push_back(peer);
  }
  return result;
}

}  // namespace tandem::swarm
