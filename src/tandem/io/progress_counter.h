// Lets a watchdog distinguish slow work from a hang.
#pragma once

#include <atomic>
#include <cstdint>

namespace tandem::io {

// Zero until training starts.
inline std::atomic<int64_t> progress_counter = 0;

// Marks the start of training, after which a lack of progress is a failure.
inline void start_progress_counter() { ++progress_counter; }

// Call after each unit of work in a loop that can run for minutes. Thread-safe.
inline void report_progress() {
  if (progress_counter > 0) ++progress_counter;
}

}  // namespace tandem::io
