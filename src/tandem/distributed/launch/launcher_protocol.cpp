#include "tandem/distributed/launch/launcher_protocol.h"

#include <sys/prctl.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <format>
#include <thread>

#include <nlohmann/json.hpp>

namespace tandem::distributed {
namespace {

using nlohmann::json;

// Not through stdio, whose lock a reading thread would hold while the process exits.
std::string read_stdin(int64_t bytes) {
  std::string text(bytes, '\0');
  for (int64_t bytes_read = 0; bytes_read < bytes;) {
    const ssize_t count = ::read(STDIN_FILENO, text.data() + bytes_read, bytes - bytes_read);
    if (count > 0) {
      bytes_read += count;
    } else if (count == 0 || errno != EINTR) {
      std::raise(SIGKILL);  // mpirun then terminates the other ranks
    }
  }
  return text;
}

void broadcast(Transport& transport, void* data, int64_t bytes) {
  std::vector<Message> sends, receives;
  if (transport.rank() != 0) receives.push_back({0, data, bytes});
  for (int peer = 1; transport.rank() == 0 && peer < transport.size(); ++peer) {
    sends.push_back({peer, data, bytes});
  }
  transport.batch_isend_irecv(0, sends, receives)->wait();
}

constexpr int kSizeDigits = 12;

}  // namespace

// In CBOR, since paths need not be UTF-8.
std::string encode_worker_arguments(const Strings& worker_arguments) {
  std::string bytes;
  json::to_cbor(worker_arguments, bytes);
  return std::format("{:0{}}", bytes.size(), kSizeDigits) + bytes;
}

Strings receive_worker_arguments(Transport& transport) {
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);  // mpirun, or its daemon, may be killed too
  std::string bytes;
  if (transport.rank() == 0) {
    send_event({Event::kJoined});
    bytes = read_stdin(std::stoll(read_stdin(kSizeDigits)));
    std::thread([] {
      while (!read_stdin(1).empty()) ::kill(::getpid(), SIGTERM);
    }).detach();
  }
  int64_t size = std::ssize(bytes);
  broadcast(transport, &size, sizeof size);
  bytes.resize(size);
  broadcast(transport, bytes.data(), size);
  return json::from_cbor(bytes);
}

void send_event(const Event& event) {
  const json record = {{"kind", event.kind}, {"text", event.text}, {"status", event.status}};
  const std::string line = record.dump(-1, ' ', true, json::error_handler_t::replace) + '\n';
  std::fputs(line.c_str(), stdout);
  std::fflush(stdout);
}

std::optional<Event> decode_event(std::string_view line) {
  const json record = json::parse(line, nullptr, /*allow_exceptions=*/false);
  if (!record.contains("kind")) return std::nullopt;
  return Event{record.at("kind"), record.at("text"), record.at("status")};
}

}  // namespace tandem::distributed
