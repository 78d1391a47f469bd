// The process-wide effects that a program may opt in to. Without a Runtime, the library leaves
// LibTorch's allocator and the signal handlers as they are.
#pragma once

#include <functional>

namespace tandem::runtime {

// Makes LibTorch reuse large CPU tensors, and lets `catch_stop_signals` install signal handlers. At
// most one may exist at a time.
class Runtime {
 public:
  Runtime();
  Runtime(const Runtime&) = delete;
  Runtime& operator=(const Runtime&) = delete;
  ~Runtime();
};

// Call when work begins that can stop gracefully. If a Runtime exists, SIGINT, SIGTERM, SIGUSR1 and
// SIGHUP (unless under nohup) then only set the stop signal. A second SIGINT ends the process,
// unless it follows the first within half a second.
void catch_stop_signals();
// Sets the `callback` that `catch_stop_signals` calls after it has installed the handlers.
void set_handlers_installed_callback(std::function<void()> callback);
// Returns the stop signal that was received, or 0.
int get_stop_signal();

}  // namespace tandem::runtime
