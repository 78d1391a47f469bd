#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>

namespace tandem::logging {

// Shows training progress on stderr: a bar on a terminal, otherwise one line per logged step.
class ProgressBar {
 public:
  // `peak_tokens_per_s` is the throughput at the device's peak FLOP/s.
  ProgressBar(int64_t first_step, int64_t total_steps, std::optional<double> peak_tokens_per_s);
  ~ProgressBar();

  struct StepStats {
    int64_t step;
    double loss, tokens_per_s;
    bool is_logged;
  };
  void show(const StepStats& stats);

 private:
  using Clock = std::chrono::steady_clock;

  int64_t first_step_, total_steps_;
  std::optional<double> peak_tokens_per_s_;
  Clock::time_point start_ = Clock::now(), last_draw_time_;
};

// Sends spdlog's messages to stderr, clearing the progress bar's line before each.
void log_to_stderr();

// Sends log messages and the bar to `write` instead, formatted for a terminal that is `columns`
// wide; 0 means no terminal.
void redirect_log(std::function<void(const std::string&)> write, int columns);

// The width of stderr, or 0 if it is not a terminal.
int get_terminal_columns();

}  // namespace tandem::logging
