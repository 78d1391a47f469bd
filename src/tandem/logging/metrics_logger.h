#pragma once

#include <chrono>
#include <functional>

#include "tandem/logging/sink.h"
#include "tandem/logging/step_log.h"

namespace tandem::logging {

// Writes a run's metrics and samples to its JSONL logs, TensorBoard and W&B. A failure of the last
// two only logs a warning.
class MetricsLogger {
 public:
  struct Destination {
    io::Path directory;
    std::string url;  // as the user specified it
    // Uploads a file of `directory`, if the output is in a bucket.
    std::function<void(const std::string&)> upload;
  };
  // Discards the records that an interrupted run wrote after `step` (training) and `validated_step`
  // (validation and samples).
  MetricsLogger(Destination destination, const LogOptions& options, int64_t step,
                int64_t validated_step);
  MetricsLogger(const MetricsLogger&) = delete;
  MetricsLogger& operator=(const MetricsLogger&) = delete;

  using PhaseSeconds = std::vector<std::pair<std::string_view, double>>;
  // `contribution_stats` is a swarm's statistics as JSON, or empty.
  void log_step(const nlohmann::ordered_json& record, const PhaseSeconds& phases,
                const std::string& contribution_stats);
  void log_validation(int64_t step, const nlohmann::ordered_json& results);
  void log_text(int64_t step, const std::string& text);
  void log_images(int64_t step, const io::Image& image_grid);

  // Makes all records so far durable.
  void sync(const std::string& contribution_stats);

 private:
  void call_or_disable_sink(const std::string& sink_name, const std::function<void()>& call);
  void write_to_sinks(const std::function<void(Sink&)>& call);
  void write_contribution_stats(const std::string& contribution_stats);

  Destination destination_;
  StepLog metrics_, timing_, validations_, samples_;
  std::string event_file_;
  std::map<std::string, std::unique_ptr<Sink>> sinks_;  // null once they have failed
  std::chrono::steady_clock::time_point next_stats_write_time_;
};

}  // namespace tandem::logging
