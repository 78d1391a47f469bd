// One Zenoh session over TLS: a router that is connected to no other, or a client of one router.
#pragma once

#include <functional>
#include <memory>

#include "tandem/swarm/transport/certificates.h"

namespace tandem::swarm {

// Whether `text` is HOST:PORT with a host name, an IPv4 address or a bracketed IPv6 address, and
// nothing that Zenoh would parse as a setting.
bool is_address(std::string_view text);

// Zenoh's sockets wait indefinitely on an unreachable peer, and then linger for 10 s on close, in
// the thread that serves all other sockets. Zenoh has no setting for either, so this finds the new
// sockets and sets their options. Call it every second.
void set_socket_timeouts(double timeout_seconds);

class Session {
 public:
  struct Settings {
    // A client with no certificate can connect only to a router whose `uses_mutual_tls` is false.
    Credentials credentials;
    bool uses_mutual_tls = true;
    double timeout_seconds = 6;  // idle time that closes a connection
    int64_t max_message_bytes = 16 << 20;
  };
  // Throws UserError.
  static std::unique_ptr<Session> listen(const std::string& address, const Settings& settings);
  // Null if `address` does not respond, or either side rejects the other. Once connected, the
  // session reconnects automatically whenever the connection is lost.
  static std::unique_ptr<Session> dial(const std::string& address, const Settings& settings);

  struct Handle;
  explicit Session(std::shared_ptr<Handle> handle) : handle_(std::move(handle)) {}
  Session(const Session&) = delete;
  ~Session() { deactivate(); }

  // Callbacks run on Zenoh's threads, until `deactivate`.
  void subscribe(const std::string& key, std::function<void(std::string)> callback);
  // Declares a liveliness token `key`, which the router's other sessions see for the lifetime of
  // this one.
  void declare_liveliness(const std::string& key);
  void subscribe_liveliness(const std::string& keys,
                            std::function<void(std::string_view key, bool is_present)> callback);

  // kBulk and kUrgent block the thread of a congested connection on the path. kUrgent and
  // kDroppable have priority over kBulk.
  enum class DeliveryClass { kBulk, kUrgent, kDroppable };
  // Delivery is not confirmed.
  void put(const std::string& key, std::string bytes, DeliveryClass delivery_class) const;
  // For a client session only.
  bool is_connected() const;

  // Stops the callbacks and drops the liveliness tokens. The connections stay open until the
  // process ends, because Zenoh 1.7 aborts the process if a session is closed just as the other
  // side closes.
  void deactivate();
  // Closes the connection. Safe only for a client whose router closed long ago or is not about to
  // close.
  void disconnect();

 private:
  std::shared_ptr<Handle> handle_;
};

}  // namespace tandem::swarm
