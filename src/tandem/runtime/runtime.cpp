#include "tandem/runtime/runtime.h"

#include <atomic>
#include <chrono>
#include <csignal>

#include "tandem/runtime/gpu.h"
#include "tandem/runtime/host_memory.h"

namespace tandem::runtime {
namespace {

bool has_runtime = false;
std::atomic<int> received_signal = 0;
std::function<void()> handlers_installed_callback;

// `timeout` and process supervisors signal both a process and its group, so one interrupt can
// arrive twice.
void handle_stop_signal(int number) {
  using Clock = std::chrono::steady_clock;
  constexpr std::chrono::milliseconds kDuplicateWindow(500);
  static std::atomic<Clock::time_point> first_interrupt_time;
  received_signal = number;
  if (number != SIGINT) return;
  const Clock::time_point now = Clock::now();
  Clock::time_point first;
  if (first_interrupt_time.compare_exchange_strong(first, now)) return;
  if (now - first < kDuplicateWindow) return;
  std::signal(SIGINT, SIG_DFL);
  std::raise(SIGINT);
}

}  // namespace

Runtime::Runtime() {
  has_runtime = true;
  // An emulated GPU has its own allocator.
  if (!is_gpu(c10::kCPU)) reuse_host_memory();
}

Runtime::~Runtime() { has_runtime = false; }

void catch_stop_signals() {
  if (!has_runtime) return;
  for (const int signal : {SIGINT, SIGTERM, SIGUSR1, SIGHUP}) {
    struct sigaction action = {};
    ::sigaction(signal, nullptr, &action);
    if (signal == SIGHUP && action.sa_handler == SIG_IGN) continue;
    action.sa_handler = handle_stop_signal;
    action.sa_flags = SA_RESTART;
    ::sigaction(signal, &action, nullptr);
  }
  // Ctrl-C also ends a `tee` that stderr is piped to, which must not prevent the final checkpoint.
  std::signal(SIGPIPE, SIG_IGN);
  if (handlers_installed_callback) handlers_installed_callback();
}

void set_handlers_installed_callback(std::function<void()> callback) {
  handlers_installed_callback = std::move(callback);
}

int get_stop_signal() { return received_signal; }

}  // namespace tandem::runtime
