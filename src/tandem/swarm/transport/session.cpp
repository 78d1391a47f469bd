#include "tandem/swarm/transport/session.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <zenoh.h>

#include <algorithm>
#include <charconv>
#include <deque>
#include <filesystem>
#include <mutex>
#include <shared_mutex>

#include <nlohmann/json.hpp>

#include "tandem/core/error.h"
#include "tandem/core/strings.h"

namespace tandem::swarm {

struct Session::Handle {
  z_owned_session_t session;
  std::deque<z_owned_liveliness_token_t> tokens;
  std::shared_mutex callback_mutex;
  bool is_deactivated = false;
};

namespace {

using nlohmann::json;

json make_zenoh_config(bool is_listener, const std::string& address,
                       const Session::Settings& settings) {
  const Credentials& credentials = settings.credentials;
  // A certificate identifies a person and not a host, so host names are not verified.
  json tls = {{"root_ca_certificate_base64", to_base64(credentials.authority)},
              {"enable_mtls", settings.uses_mutual_tls},
              {"verify_name_on_connect", false},
              {"close_link_on_expiration", true}};
  if (is_listener || settings.uses_mutual_tls) {
    const std::string side = is_listener ? "listen" : "connect";
    tls[side + "_certificate_base64"] = to_base64(credentials.certificate);
    tls[side + "_private_key_base64"] = to_base64(credentials.key);
  }
  const auto milliseconds = static_cast<int64_t>(1000 * settings.timeout_seconds);
  json config = {{"mode", is_listener ? "router" : "client"}};
  config[is_listener ? "listen" : "connect"]["endpoints"] = {"tls/" + address};
  config["connect"]["retry"] = {{"period_init_ms", 200}, {"period_max_ms", milliseconds / 2}};
  config["scouting"]["multicast"]["enabled"] = false;
  config["scouting"]["gossip"]["enabled"] = false;
  config["timestamping"]["enabled"] = false;
  json& transport = config["transport"];
  transport["shared_memory"]["enabled"] = false;
  transport["unicast"]["open_timeout"] = milliseconds / 2;
  transport["unicast"]["max_sessions"] = 4096;
  transport["link"] = {{"protocols", {"tls"}}, {"tls", tls}};
  transport["link"]["rx"]["max_message_size"] = settings.max_message_bytes;
  json& tx_config = transport["link"]["tx"];
  tx_config["lease"] = milliseconds;
  // The maximum queue size that Zenoh allows, so that a broken connection seldom fills its queue.
  tx_config["queue"]["size"] = {{"interactive_high", 16}, {"data", 16}};
  // In µs; long enough for a full chunk on a slow, shared link.
  tx_config["queue"]["congestion_control"]["block"]["wait_before_close"] = 10'000 * milliseconds;
  return config;
}

std::unique_ptr<Session> open_zenoh_session(const json& settings) {
  // A receiving thread blocks while it relays to a slow peer, and a thread that closes a connection
  // waits for any put that its full queue blocks. So each pool needs spare threads.
  constexpr auto kThreads =
      "(rx: (worker_threads: 8), tx: (worker_threads: 8), net: (worker_threads: 8))";
  static std::once_flag once;
  std::call_once(once, ::setenv, "ZENOH_RUNTIME", kThreads, /*overwrite=*/0);
  z_owned_config_t config;
  if (zc_config_from_str(&config, settings.dump().c_str()) != Z_OK) {
    throw std::logic_error("Zenoh rejected its configuration");
  }
  auto handle = std::make_shared<Session::Handle>();
  if (z_open(&handle->session, z_move(config), nullptr) != Z_OK) return nullptr;
  return std::make_unique<Session>(std::move(handle));
}

z_view_keyexpr_t make_key_expression(const std::string& key) {
  z_view_keyexpr_t view;
  if (z_view_keyexpr_from_str(&view, key.c_str()) != Z_OK) throw std::logic_error("bad key " + key);
  return view;
}

using OnSample = std::function<void(const z_loaned_sample_t*)>;

z_owned_closure_sample_t make_sample_closure(const std::shared_ptr<Session::Handle>& handle,
                                             OnSample callback) {
  auto call = [handle, callback = std::move(callback)](const z_loaned_sample_t* sample) {
    const std::shared_lock lock(handle->callback_mutex);
    if (!handle->is_deactivated) callback(sample);
  };
  z_owned_closure_sample_t closure;
  z_closure_sample(
      &closure,
      [](z_loaned_sample_t* sample, void* context) { (*static_cast<OnSample*>(context))(sample); },
      [](void* context) { delete static_cast<OnSample*>(context); }, new OnSample(std::move(call)));
  return closure;
}

}  // namespace

void set_socket_timeouts(double timeout_seconds) {
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd", ignored)) {
    const int socket = std::stoi(entry.path().filename());
    linger linger_option{};
    socklen_t size = sizeof(linger_option);
    if (::getsockopt(socket, SOL_SOCKET, SO_LINGER, &linger_option, &size) != 0 ||
        linger_option.l_onoff == 0)
      continue;
    linger_option = {};
    const auto milliseconds = static_cast<unsigned>(1000 * timeout_seconds);
    ::setsockopt(socket, SOL_SOCKET, SO_LINGER, &linger_option, sizeof(linger_option));
    ::setsockopt(socket, IPPROTO_TCP, TCP_USER_TIMEOUT, &milliseconds, sizeof(milliseconds));
  }
}

bool is_address(std::string_view text) {
  const size_t colon = text.rfind(':');
  if (colon == std::string_view::npos || colon == 0 || text.size() > 255) return false;
  uint16_t port = 0;
  const auto [end, error] = std::from_chars(&text[colon] + 1, text.data() + text.size(), port);
  std::string_view host = text.substr(0, colon);
  const bool bracketed = host.size() > 2 && host.front() == '[' && host.back() == ']';
  if (bracketed) host = host.substr(1, host.size() - 2);
  return error == std::errc() && end == text.data() + text.size() && port != 0 &&
         std::ranges::all_of(host, [&](unsigned char c) {
           return std::isalnum(c) != 0 || c == '.' || (bracketed ? c == ':' : c == '-');
         });
}

std::unique_ptr<Session> Session::listen(const std::string& address, const Settings& settings) {
  auto session = is_address(address)
                     ? open_zenoh_session(make_zenoh_config(true, address, settings))
                     : nullptr;
  if (session) return session;
  throw UserError("cannot listen on {}; choose a free port on an address of this machine", address);
}

std::unique_ptr<Session> Session::dial(const std::string& address, const Settings& settings) {
  return is_address(address) ? open_zenoh_session(make_zenoh_config(false, address, settings))
                             : nullptr;
}

void Session::deactivate() {
  {
    const std::scoped_lock lock(handle_->callback_mutex);
    handle_->is_deactivated = true;
  }
  for (auto& token : std::exchange(handle_->tokens, {})) z_drop(z_move(token));
}

void Session::disconnect() {
  deactivate();
  z_drop(z_move(handle_->session));
}

void Session::subscribe(const std::string& key, std::function<void(std::string)> callback) {
  auto closure = make_sample_closure(
      handle_, [callback = std::move(callback)](const z_loaned_sample_t* sample) {
        std::string bytes;
        bytes.reserve(z_bytes_len(z_sample_payload(sample)));
        z_bytes_slice_iterator_t slices = z_bytes_get_slice_iterator(z_sample_payload(sample));
        for (z_view_slice_t slice; z_bytes_slice_iterator_next(&slices, &slice);) {
          bytes.append(reinterpret_cast<const char*>(z_slice_data(z_loan(slice))),
                       z_slice_len(z_loan(slice)));
        }
        callback(std::move(bytes));
      });
  const z_view_keyexpr_t view = make_key_expression(key);
  z_declare_background_subscriber(z_loan(handle_->session), z_loan(view), z_move(closure), nullptr);
}

void Session::declare_liveliness(const std::string& key) {
  const z_view_keyexpr_t view = make_key_expression(key);
  z_liveliness_declare_token(z_loan(handle_->session), &handle_->tokens.emplace_back(),
                             z_loan(view), nullptr);
}

void Session::subscribe_liveliness(const std::string& keys,
                                   std::function<void(std::string_view, bool)> callback) {
  auto closure = make_sample_closure(
      handle_, [callback = std::move(callback)](const z_loaned_sample_t* sample) {
        z_view_string_t key;
        z_keyexpr_as_view_string(z_sample_keyexpr(sample), &key);
        callback({z_string_data(z_loan(key)), z_string_len(z_loan(key))},
                 z_sample_kind(sample) == Z_SAMPLE_KIND_PUT);
      });
  const z_view_keyexpr_t view = make_key_expression(keys);
  z_liveliness_subscriber_options_t options{.history = true};
  z_liveliness_declare_background_subscriber(z_loan(handle_->session), z_loan(view),
                                             z_move(closure), &options);
}

void Session::put(const std::string& key, std::string bytes, DeliveryClass delivery_class) const {
  auto* const buffer = new std::string(std::move(bytes));
  z_owned_bytes_t payload;
  z_bytes_from_buf(
      &payload, reinterpret_cast<uint8_t*>(buffer->data()), buffer->size(),
      [](void* /*data*/, void* context) { delete static_cast<std::string*>(context); }, buffer);
  z_put_options_t options;
  z_put_options_default(&options);
  options.congestion_control = delivery_class == DeliveryClass::kDroppable
                                   ? Z_CONGESTION_CONTROL_DROP
                                   : Z_CONGESTION_CONTROL_BLOCK;
  options.priority =
      delivery_class == DeliveryClass::kBulk ? Z_PRIORITY_DATA : Z_PRIORITY_INTERACTIVE_HIGH;
  options.is_express = true;
  const z_view_keyexpr_t view = make_key_expression(key);
  z_put(z_loan(handle_->session), z_loan(view), z_move(payload), &options);
}

bool Session::is_connected() const {
  bool has_router = false;
  z_owned_closure_zid_t closure;
  z_closure_zid(
      &closure, [](const z_id_t* /*router*/, void* found) { *static_cast<bool*>(found) = true; },
      nullptr, &has_router);
  z_info_routers_zid(z_loan(handle_->session), z_move(closure));
  return has_router;
}

}  // namespace tandem::swarm
