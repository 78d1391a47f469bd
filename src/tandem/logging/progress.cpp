#include "tandem/logging/progress.h"

#include <spdlog/sinks/base_sink.h>
#include <spdlog/spdlog.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <format>
#include <iostream>

#include "tandem/core/strings.h"
#include "tandem/io/remote.h"

namespace tandem::logging {
namespace {

constexpr auto kClearLine = "\r\x1b[K";

struct Console {
  std::function<void(const std::string&)> write = [](const std::string& text) {
    std::cerr << text;
  };
  std::function<int()> columns = get_terminal_columns;
} console;

bool is_terminal() { return console.columns() > 0; }

class ConsoleSink : public spdlog::sinks::base_sink<std::mutex> {
  void sink_it_(const spdlog::details::log_msg& message) override {
    const std::string text = io::redact_urls({message.payload.data(), message.payload.size()});
    console.write((is_terminal() ? kClearLine : "") + text + '\n');
  }
  void flush_() override {}
};

std::string format_duration(double seconds) {
  const auto total_seconds = static_cast<int64_t>(seconds);
  const std::string minutes =
      std::format("{:02}:{:02}", total_seconds / 60 % 60, total_seconds % 60);
  return total_seconds < 3600 ? minutes : std::format("{}:{}", total_seconds / 3600, minutes);
}

}  // namespace

ProgressBar::ProgressBar(int64_t first_step, int64_t total_steps,
                         std::optional<double> peak_tokens_per_s)
    : first_step_(first_step), total_steps_(total_steps), peak_tokens_per_s_(peak_tokens_per_s) {}

ProgressBar::~ProgressBar() {
  if (is_terminal()) console.write(kClearLine);
}

void ProgressBar::show(const StepStats& stats) {
  const Clock::time_point now = Clock::now();
  const bool should_draw_bar = is_terminal() && stats.step < total_steps_;
  if (should_draw_bar ? now - last_draw_time_ < std::chrono::milliseconds(100) : !stats.is_logged)
    return;
  last_draw_time_ = now;

  const double seconds_per_step =
      std::chrono::duration<double>(now - start_).count() / (stats.step - first_step_);
  std::string line = std::format("step {}/{}  loss {:.4f}  {} tokens/s", stats.step, total_steps_,
                                 stats.loss, format_integer(stats.tokens_per_s));
  if (peak_tokens_per_s_) {
    line += std::format(" ({:.0f}% of peak)", 100 * stats.tokens_per_s / *peak_tokens_per_s_);
  }
  if (stats.step < total_steps_)
    line += "  " + format_duration(seconds_per_step * (total_steps_ - stats.step)) + " left";
  if (!should_draw_bar) {
    spdlog::info("{}", line);
    return;
  }
  // A line that wraps could not be overwritten.
  const int max_length = console.columns() - 1;
  const int width = std::clamp<int>(max_length - std::ssize(line) - 3, 0, 30);
  const std::string filled(width * stats.step / total_steps_, '=');
  if (width > 0) line = std::format("[{:<{}}] {}", filled, width, line);
  console.write(kClearLine + line.substr(0, max_length));
}

void log_to_stderr() {
  spdlog::set_default_logger(
      std::make_shared<spdlog::logger>("tandem", std::make_shared<ConsoleSink>()));
}

void redirect_log(std::function<void(const std::string&)> write, int columns) {
  console = {std::move(write), [columns] { return columns; }};
}

int get_terminal_columns() {
  if (::isatty(STDERR_FILENO) == 0) return 0;
  winsize size{};
  return ::ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

}  // namespace tandem::logging
