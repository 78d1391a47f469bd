#include "tandem/swarm/transport/links.h"

#include <algorithm>
#include <charconv>
#include <format>
#include <utility>

namespace tandem::swarm {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

// An address that has long been unreachable is dropped once there are more than
// kAddressEvictionThreshold.
constexpr size_t kAddressEvictionThreshold = 512, kMaxAddresses = 1024;
constexpr size_t kMaxDroppableFrameBytes = 1024;
constexpr int kMaxEmptyPolls = 1;

std::string get_peer_topic(PeerId peer) { return std::format("to/{:x}", peer); }

}  // namespace

void Links::close() {
  {
    const std::scoped_lock lock(mutex_);
    if (std::exchange(is_closing_, true)) return;
  }
  for (auto& [address, link] : dialed_links_) link.dial_thread.request_stop();
  detach(local_link_);
  for (auto& [address, link] : dialed_links_) link.dial_thread.join();
}

void Links::attach(Link& link, const std::shared_ptr<Session>& session) {
  {
    const std::scoped_lock lock(mutex_);
    link.session = session;
  }
  session->subscribe(get_peer_topic(self_), handlers_.on_frame);
  session->subscribe_liveliness("peer/*", [this, &link](std::string_view key, bool is_present) {
    PeerId peer = 0;
    std::from_chars(key.data() + key.find('/') + 1, key.data() + key.size(), peer, 16);
    const std::scoped_lock lock(mutex_);
    if (peer != 0 && peer != self_ && link.session) update_path(link, peer, is_present);
  });
  session->declare_liveliness(std::format("peer/{:x}", self_));
}

void Links::detach(Link& link) {
  std::shared_ptr<Session> session;
  {
    const std::scoped_lock lock(mutex_);
    session = std::exchange(link.session, nullptr);
    while (!link.peers.empty()) update_path(link, *link.peers.begin(), false);
  }
  if (session) session->deactivate();
}

void Links::update_path(Link& link, PeerId peer, bool is_present) {
  if (is_present && (paths_.contains(peer) || paths_.size() < kMaxPeers)) {
    link.peers.insert(peer);
    auto& paths = paths_[peer];
    if (paths.insert(&link).second && paths.size() == 1)
      handlers_.on_reachability_change(peer, true);
  } else if (!is_present && link.peers.erase(peer) > 0) {
    paths_.at(peer).erase(&link);
    if (!paths_.at(peer).empty()) return;
    paths_.erase(peer);
    handlers_.on_reachability_change(peer, false);
  }
}

void Links::dial(const std::string& address, PeerId owner) {
  const std::scoped_lock lock(mutex_);
  if (is_closing_ || !is_address(address)) return;
  std::erase_if(dialed_links_, [](const auto& entry) { return entry.second.is_abandoned; });
  if (!dialed_links_.contains(address) && dialed_links_.size() == kMaxAddresses) return;
  Link& link = dialed_links_[address];
  if (owner != 0) link.owner = owner;
  if (link.dial_thread.joinable()) return;
  link.dial_thread = std::jthread(
      [this, address, &link](const std::stop_token& stop) { run_dial_loop(stop, address, link); });
}

void Links::run_dial_loop(const std::stop_token& stop, const std::string& address, Link& link) {
  const auto pause = [&](Clock::duration duration) {
    std::unique_lock lock(mutex_);
    pause_.wait_for(lock, stop, duration, [] { return false; });
    return !stop.stop_requested();
  };
  Clock::time_point last_connected_time = Clock::now();
  std::shared_ptr<Session> session;
  for (int empty_poll_count = 0;;) {
    // Zenoh reconnects automatically, but sometimes without discovering the peers.
    if (!session || empty_poll_count > kMaxEmptyPolls) {
      if (std::shared_ptr<Session> new_session = Session::dial(address, settings_)) {
        detach(link);
        if (session) session->disconnect();
        session = std::move(new_session);
        attach(link, session);
        empty_poll_count = 0;
      }
    }
    const bool connected = session && session->is_connected();
    if (connected) last_connected_time = Clock::now();
    const Clock::duration disconnected_duration = Clock::now() - last_connected_time;
    if (!pause(std::clamp<Clock::duration>(disconnected_duration / 10, session ? 1s : 200ms, 1min)))
      break;
    const std::scoped_lock lock(mutex_);
    const bool has_expected_peer =
        link.owner != 0 ? link.peers.contains(link.owner) : !link.peers.empty();
    empty_poll_count = connected && !has_expected_peer ? empty_poll_count + 1 : 0;
    if (disconnected_duration > 10min && dialed_links_.size() > kAddressEvictionThreshold) break;
  }
  detach(link);
  if (stop.stop_requested()) return;
  if (session) session->disconnect();
  const std::scoped_lock lock(mutex_);
  link.is_abandoned = true;
}

void Links::send(PeerId to, std::string frame, bool is_urgent) const {
  Session::DeliveryClass kind =
      is_urgent ? Session::DeliveryClass::kUrgent : Session::DeliveryClass::kBulk;
  std::shared_ptr<Session> session;
  {
    const std::scoped_lock lock(mutex_);
    const auto found = paths_.find(to);
    if (found == paths_.end()) return;
    const auto& paths = found->second;
    auto path = std::ranges::find(paths, to, &Link::owner);
    if (path == paths.end()) path = paths.find(&local_link_);
    if (path == paths.end()) {
      // Each pair of peers uses one relay, and pairs are spread over the relays. A heartbeat must
      // not block a relay.
      path = std::next(paths.begin(), (to ^ self_) / 2 % paths.size());
      if (is_urgent && frame.size() < kMaxDroppableFrameBytes)
        kind = Session::DeliveryClass::kDroppable;
    }
    session = (*path)->session;
  }
  session->put(get_peer_topic(to), std::move(frame), kind);
}

Strings Links::get_addresses(bool connected_only) const {
  const std::scoped_lock lock(mutex_);
  Strings result;
  for (const auto& [address, link] : dialed_links_) {
    if (!connected_only || !link.peers.empty()) result.push_back(address);
  }
  return result;
}

}  // namespace tandem::swarm
