#include "tandem/swarm/transport/admission.h"

#include <spdlog/spdlog.h>

#include "tandem/core/error.h"
#include "tandem/swarm/protocol/wire.h"
#include "tandem/swarm/transport/queue.h"
#include "tandem/swarm/transport/session.h"

namespace tandem::swarm {
namespace {

using namespace std::chrono_literals;

constexpr auto kAdmissionRequestTopic = "ask";
constexpr int64_t kMaxAdmissionRequestBytes = 4096, kMaxAdmissionResponseBytes = 256 << 20,
                  kMaxPendingAdmissionRequests = 16;

std::string get_response_topic(const Digest& client_key) {
  return std::format("answer/{:x}", truncate_digest(client_key));
}

}  // namespace

void serve_admission_requests(const std::string& address, const Credentials& credentials,
                              const Channel::Secret& secret,
                              const std::function<std::string(std::string_view)>& handle_request,
                              const std::function<bool()>& should_stop) {
  BoundedQueue<std::string> requests(kMaxPendingAdmissionRequests);
  const auto session = Session::listen(
      address,
      {.credentials = credentials, .uses_mutual_tls = false, .max_message_bytes = 1 << 16});
  session->subscribe(kAdmissionRequestTopic, [&](std::string frame) {
    if (frame.size() > sizeof(Digest) && std::ssize(frame) <= kMaxAdmissionRequestBytes) {
      requests.push(std::move(frame), 1);
    }
  });
  spdlog::info("admitting on {}", address);
  while (!should_stop()) {
    set_socket_timeouts(Session::Settings().timeout_seconds);
    const auto frame = requests.pop(100ms);
    if (!frame) continue;
    const auto client_key = wire::decode<Digest>(Blob(frame->substr(0, sizeof(Digest))));
    const auto channel = Channel::create(secret, client_key);
    if (const Blob request = channel ? channel->open(*frame, sizeof(Digest)) : Blob()) {
      const auto write = [&](std::string& out) { out += handle_request(request.bytes()); };
      session->put(get_response_topic(client_key), channel->seal("", write),
                   Session::DeliveryClass::kBulk);
    }
  }
}

std::string send_admission_request(const std::string& address, const std::string& authority,
                                   const Digest& service_key, std::string_view request) {
  const auto secret = Channel::Secret::generate();
  const auto channel = Channel::create(secret, service_key);
  BoundedQueue<Blob> responses(1);
  const auto session = Session::dial(address, {.credentials = {.authority = authority},
                                               .uses_mutual_tls = false,
                                               .max_message_bytes = kMaxAdmissionResponseBytes});
  if (channel && session) {
    session->subscribe(get_response_topic(secret.compute_public_key()), [&](std::string frame) {
      if (const Blob response = channel->open(std::move(frame), 0)) responses.push(response, 1);
    });
    session->put(kAdmissionRequestTopic,
                 channel->seal(wire::encode(secret.compute_public_key()),
                               [&](std::string& out) { out += request; }),
                 Session::DeliveryClass::kUrgent);
    for (int second = 0; second < 600 && session->is_connected(); ++second) {
      if (const auto response = responses.pop(1s)) {
        session->disconnect();
        return std::string(response->bytes());
      }
    }
  }
  throw UserError("the swarm's admission service at {} does not respond; try again later", address);
}

}  // namespace tandem::swarm
