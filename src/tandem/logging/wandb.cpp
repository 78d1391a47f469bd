#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <spdlog/spdlog.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <random>

#include <nlohmann/json.hpp>

#include "tandem/logging/files.h"
#include "tandem/logging/sink.h"

namespace tandem::logging {
namespace {

const std::map<std::string_view, std::string_view> kEmbeddedFiles = {
#include "wandb_client.inc"
};

using nlohmann::json;

// The id is stored, so that a resumed run continues the same W&B run.
std::string get_or_create_run_id(const io::Path& directory) {
  const io::Path file = directory / kWandbIdFile;
  if (std::random_device device; !exists(file))
    io::write_file(file, std::format("{:08x}{:08x}", device(), device()));
  return io::read_file(file, 64);
}

// Runs assets/wandb_client.py, which reads JSON lines from a socket and writes back only errors.
class WandbSink final : public Sink {
 public:
  WandbSink(const LogOptions::Wandb& options, const io::Path& directory) {
    const auto config = get_redacted_values(io::read_file(directory / kRecipeFile), kRecipeFile);
    enqueue({{"id", get_or_create_run_id(directory)},
             {"dir", directory},
             {"project", options.project},
             {"entity", options.entity},
             {"name", options.name},
             {"notes", options.notes},
             {"config", config}});
    start();
  }

  ~WandbSink() override {
    using namespace std::chrono_literals;
    const auto deadline = std::chrono::steady_clock::now() + (failed_ ? 0s : 30s);
    bool has_exited = false;
    while (!has_exited && std::chrono::steady_clock::now() < deadline) {
      send_some();
      if (unsent_.empty()) ::shutdown(socket_, SHUT_WR);
      ::poll(nullptr, 0, 20);
      has_exited = ::waitpid(pid_, nullptr, WNOHANG) != 0;
    }
    if (const std::string error_message = read_client_error(); !error_message.empty())
      spdlog::warn("W&B has failed: {}", error_message);
    if (!has_exited && !failed_) spdlog::warn("W&B is still uploading, as process {}", pid_);
    ::close(socket_);
  }

  void log_scalars(int64_t step, const Scalars& values) override {
    log({{"step", step}, {"scalars", values}});
  }
  void log_text(int64_t step, const std::string& text) override {
    log({{"step", step}, {"text", text}});
  }
  void log_image(int64_t step, const io::Image& /*image*/, const io::Path& png_path) override {
    log({{"step", step}, {"picture", png_path}});
  }

 private:
  void start() {
    std::array<int, 2> sockets{};
    if (::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, sockets.data()) != 0) {
      throw std::system_error(errno, std::generic_category(), "cannot create a socket");
    }
    posix_spawn_file_actions_t file_actions;
    ::posix_spawn_file_actions_init(&file_actions);
    ::posix_spawn_file_actions_adddup2(&file_actions, sockets[1], STDIN_FILENO);
    // The client may outlive the run, and must not block a process that reads the run's output.
    ::posix_spawn_file_actions_addopen(&file_actions, STDOUT_FILENO, "/dev/null", O_WRONLY, 0);
    ::posix_spawn_file_actions_adddup2(&file_actions, STDOUT_FILENO, STDERR_FILENO);
    // In its own session, so that Ctrl-C does not kill it before it has read the last lines.
    posix_spawnattr_t attributes;
    ::posix_spawnattr_init(&attributes);
    ::posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID);
    std::string python = io::get_env("TANDEM_PYTHON").value_or("python3"), flag = "-c";
    std::string script(kEmbeddedFiles.at("wandb_client.py"));
    const std::array<char*, 4> arguments = {python.data(), flag.data(), script.data(), nullptr};
    const int error = ::posix_spawnp(&pid_, python.c_str(), &file_actions, &attributes,
                                     arguments.data(), environ);
    ::posix_spawn_file_actions_destroy(&file_actions);
    ::posix_spawnattr_destroy(&attributes);
    ::close(sockets[1]);
    socket_ = sockets[0];
    if (error == 0) return;
    ::close(socket_);
    throw std::system_error(error, std::generic_category(),
                            "cannot start " + python + ", so set TANDEM_PYTHON");
  }

  void enqueue(const json& message) {
    unsent_ += message.dump(-1, ' ', false, json::error_handler_t::replace) + '\n';
  }

  // Returns whether the client is still connected.
  bool send_some() {
    const ssize_t sent =
        ::send(socket_, unsent_.data(), unsent_.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
    if (sent > 0) unsent_.erase(0, sent);
    return sent >= 0 || errno == EAGAIN || errno == EINTR;
  }

  std::string read_client_error() const {
    std::string text(1000, '\0');
    text.resize(std::max<ssize_t>(0, ::recv(socket_, text.data(), text.size(), MSG_DONTWAIT)));
    return text;
  }

  void log(const json& message) {
    constexpr size_t kMaxUnsentBytes = 64 << 20;
    enqueue(message);
    if (send_some() && unsent_.size() < kMaxUnsentBytes) return;
    failed_ = true;
    const std::string error_message = read_client_error();
    throw std::runtime_error(error_message.empty() ? "its client has exited or stopped reading"
                                                   : error_message);
  }

  pid_t pid_ = -1;
  int socket_ = -1;
  std::string unsent_;
  bool failed_ = false;
};

}  // namespace

std::unique_ptr<Sink> open_wandb(const LogOptions::Wandb& options, const io::Path& directory) {
  return std::make_unique<WandbSink>(options, absolute(io::resolve_descriptor_path(directory)));
}

}  // namespace tandem::logging
