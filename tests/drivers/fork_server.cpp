// Preloaded into a program, this runs its `main` once for each request, in a forked process. That
// shares the half second that LibTorch's static initializers take. See support/fork_server.py.
//
// A request is one packet on stdin, with the descriptors of the three standard streams and with
// NUL-terminated strings: the working directory, the argument count, the arguments and the
// environment. The replies are the process id, and then its wait status.
#include <dlfcn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

namespace {

using Main = int (*)(int, char**, char**);
using Streams = std::array<int, 3>;

Main program_main = nullptr;

// Returns the request's strings, or none when the client has closed the socket.
std::vector<char*> receive_request(Streams& streams) {
  static std::array<char, 1 << 16> buffer;
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(Streams))> control{};
  iovec data{.iov_base = buffer.data(), .iov_len = buffer.size()};
  msghdr message{.msg_iov = &data,
                 .msg_iovlen = 1,
                 .msg_control = control.data(),
                 .msg_controllen = control.size()};
  const ssize_t size = ::recvmsg(STDIN_FILENO, &message, 0);
  if (size <= 0) return {};
  std::memcpy(streams.data(), CMSG_DATA(CMSG_FIRSTHDR(&message)), sizeof(streams));
  std::vector<char*> strings;
  for (char* text = buffer.data(); text < buffer.data() + size; text += std::strlen(text) + 1)
    strings.push_back(text);
  return strings;
}

[[noreturn]] void run_request(const std::vector<char*>& strings, const Streams& streams) {
  for (int stream = 0; stream < 3; ++stream) {
    ::dup2(streams[stream], stream);
    ::close(streams[stream]);
  }
  if (::chdir(strings[0]) != 0) std::abort();
  const auto argument_count = static_cast<int>(std::strtol(strings[1], nullptr, 10));
  const auto first_variable = strings.begin() + 2 + argument_count;
  std::vector<char*> arguments(strings.begin() + 2, first_variable);
  arguments.push_back(nullptr);
  ::clearenv();
  for (auto variable = first_variable; variable != strings.end(); ++variable) ::putenv(*variable);
  const int status = program_main(argument_count, arguments.data(), environ);
  std::fflush(nullptr);
  std::_Exit(status);
}

int serve_requests(int /*argc*/, char** /*argv*/, char** /*environment*/) {
  while (true) {
    Streams streams{};
    const std::vector<char*> strings = receive_request(streams);
    if (strings.empty()) return 0;
    const pid_t pid = ::fork();
    if (pid == 0) run_request(strings, streams);
    for (const int stream : streams) ::close(stream);
    ::send(STDIN_FILENO, &pid, sizeof(pid), 0);
    int status = 0;
    ::waitpid(pid, &status, 0);
    ::send(STDIN_FILENO, &status, sizeof(status), 0);
  }
}

}  // namespace

// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming): glibc's entry point
extern "C" int __libc_start_main(Main main, int argc, char** argv, void (*init)(), void (*fini)(),
                                 void (*loader_fini)(), void* stack_end) {
  program_main = main;
  const auto start =
      reinterpret_cast<decltype(&__libc_start_main)>(::dlsym(RTLD_NEXT, "__libc_start_main"));
  return start(serve_requests, argc, argv, init, fini, loader_fini, stack_end);
}
