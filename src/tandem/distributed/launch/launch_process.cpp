#include "tandem/distributed/launch/launch_process.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <system_error>
#include <utility>

#include "tandem/core/error.h"
#include "tandem/distributed/backends/mpi_library.h"

namespace tandem::distributed {
namespace {

int check_syscall(int result) {
  if (result < 0) throw std::system_error(errno, std::generic_category(), "cannot start mpirun");
  return result;
}

std::vector<char*> to_c_string_array(const Strings& strings) {
  std::vector<char*> list;
  for (const std::string& text : strings) list.push_back(const_cast<char*>(text.c_str()));
  list.push_back(nullptr);
  return list;
}

void detach_from_signals() {
  ::setsid();
  sigset_t blocked;
  ::sigemptyset(&blocked);
  ::sigaddset(&blocked, SIGINT);
  ::sigaddset(&blocked, SIGTERM);
  ::sigprocmask(SIG_SETMASK, &blocked, nullptr);
  std::signal(SIGHUP, SIG_DFL);
  ::prctl(PR_SET_PDEATHSIG, SIGHUP);
}

}  // namespace

Mpirun::Mpirun(const Strings& arguments, const Strings& environment) {
  const std::string program = find_mpirun();
  if (::access(program.c_str(), X_OK) != 0) {
    throw UserError("{} is missing; build or install Tandem again", program);
  }
  std::vector<char*> argv = to_c_string_array(arguments);
  argv.insert(argv.begin(), const_cast<char*>(program.c_str()));
  const std::vector<char*> envp = to_c_string_array(environment);

  std::array<int, 3> child_descriptors{};
  for (int stream = 0; stream < 3; ++stream) {
    int pipe_descriptors[2];
    check_syscall(::pipe2(pipe_descriptors, O_CLOEXEC));
    pipes_[stream] = pipe_descriptors[stream == STDIN_FILENO ? 1 : 0];
    child_descriptors[stream] = pipe_descriptors[stream == STDIN_FILENO ? 0 : 1];
    ::fcntl(pipes_[stream], F_SETFL, O_NONBLOCK);
  }
  pid_ = check_syscall(::fork());
  if (pid_ == 0) {
    detach_from_signals();
    for (int stream = 0; stream < 3; ++stream) {
      ::dup2(child_descriptors[stream], stream);
      ::fcntl(stream, F_SETFD, 0);
    }
    ::execve(argv[0], argv.data(), envp.data());
    ::_exit(127);
  }
  for (const int descriptor : child_descriptors) ::close(descriptor);
}

Mpirun::~Mpirun() {
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/proc", ignored)) {
    const pid_t pid = std::strtol(entry.path().filename().c_str(), nullptr, 10);
    if (pid > 0 && ::getsid(pid) == pid_) ::kill(pid, SIGKILL);
  }
  if (!has_exited_) {
    ::kill(pid_, SIGKILL);
    ::waitpid(pid_, nullptr, 0);
  }
  for (const int descriptor : pipes_) {
    if (descriptor >= 0) ::close(descriptor);
  }
}

void Mpirun::abort() const {
  if (!has_exited_) ::kill(pid_, SIGHUP);
}

bool Mpirun::transfer_pipe_data(int timeout_ms) {
  pollfd poll_descriptors[] = {
      {input.empty() ? -1 : pipes_[0], POLLOUT}, {pipes_[1], POLLIN}, {pipes_[2], POLLIN}};
  if (::poll(poll_descriptors, 3, timeout_ms) <= 0) return false;
  if (poll_descriptors[0].revents != 0) {
    const ssize_t count = ::write(pipes_[0], input.data(), input.size());
    input.erase(0, count < 0 ? input.size() : count);
  }
  for (const int stream : {STDOUT_FILENO, STDERR_FILENO}) {
    if (poll_descriptors[stream].revents == 0) continue;
    char buffer[65536];
    const ssize_t count = ::read(pipes_[stream], buffer, sizeof buffer);
    if (count > 0) (stream == STDOUT_FILENO ? output : errors).append(buffer, count);
    if (count == 0) ::close(std::exchange(pipes_[stream], -1));
  }
  return true;
}

std::optional<int> Mpirun::poll(std::chrono::milliseconds timeout) {
  transfer_pipe_data(timeout.count());
  int status = 0;
  if (::waitpid(pid_, &status, WNOHANG) == 0) return std::nullopt;
  has_exited_ = true;
  while (transfer_pipe_data(0)) {
  }
  return WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status);
}

}  // namespace tandem::distributed
