#pragma once

#include <condition_variable>
#include <map>
#include <mutex>
#include <set>
#include <thread>

#include "tandem/core/options.h"
#include "tandem/swarm/protocol/messages.h"
#include "tandem/swarm/transport/session.h"

namespace tandem::swarm {

// Paths to other peers. A listening peer runs its own router, and every peer keeps dialing every
// router that it knows. Two outbound-only peers communicate through any of those routers.
class Links {
 public:
  struct Handlers {
    std::function<void(std::string frame)> on_frame;
    // Called when the first path to a peer opens or the last one closes. Neither handler may call
    // into Links.
    std::function<void(PeerId, bool is_present)> on_reachability_change;
  };
  Links(PeerId self, Session::Settings settings, Handlers handlers)
      : self_(self), settings_(std::move(settings)), handlers_(std::move(handlers)) {}
  ~Links() { close(); }

  void listen(const std::string& address) {
    attach(local_link_, Session::listen(address, settings_));
  }
  // `owner` is the peer that listens on `address`, or 0.
  void dial(const std::string& address, PeerId owner = 0);
  // Drops the frame if there is no path.
  void send(PeerId to, std::string frame, bool is_urgent) const;

  void close();

  // Returns all dialed addresses or, with `connected_only`, those through which a peer is
  // reachable.
  Strings get_addresses(bool connected_only) const;

 private:
  struct Link {
    std::shared_ptr<Session> session;
    std::set<PeerId> peers;
    PeerId owner = 0;
    bool is_abandoned = false;
    std::jthread dial_thread;
  };

  void attach(Link& link, const std::shared_ptr<Session>& session);
  void detach(Link& link);
  void update_path(Link& link, PeerId peer, bool is_present);
  void run_dial_loop(const std::stop_token& stop, const std::string& address, Link& link);

  PeerId self_;
  Session::Settings settings_;
  Handlers handlers_;
  mutable std::mutex mutex_;
  std::condition_variable_any pause_;
  bool is_closing_ = false;
  std::map<PeerId, std::set<const Link*>> paths_;
  Link local_link_;
  std::map<std::string, Link> dialed_links_;
};

}  // namespace tandem::swarm
