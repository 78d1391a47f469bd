#include "tandem/logging/metrics_logger.h"

#include <spdlog/spdlog.h>

#include <nlohmann/json.hpp>

#include "tandem/logging/files.h"

namespace tandem::logging {
namespace {

using Json = nlohmann::ordered_json;

constexpr auto kTensorBoard = "TensorBoard", kWandb = "W&B";

void append_scalars(const std::string& group, const Json& record, Scalars& scalars) {
  for (const auto& [key, value] : record.items()) {
    if (value.is_number() && key != "step")
      scalars.emplace_back(std::format("{}/{}", group, key), value);
  }
}

// TensorBoard reads a directory's files in name order.
std::string make_event_file_name() {
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  const int64_t microseconds = std::chrono::duration_cast<std::chrono::microseconds>(now).count();
  return std::format("{}/events.out.tfevents.{}.{:06}", kTensorBoardDirectory,
                     microseconds / 1000000, microseconds % 1000000);
}

}  // namespace

MetricsLogger::MetricsLogger(Destination destination, const LogOptions& options, int64_t step,
                             int64_t validated_step)
    : destination_(std::move(destination)),
      metrics_(destination_.directory / kMetricsFile, step),
      timing_(destination_.directory / kTimingFile, step),
      validations_(destination_.directory / kValidationFile, validated_step),
      samples_(destination_.directory / kSamplesFile, validated_step),
      event_file_(make_event_file_name()) {
  if (options.tensorboard) {
    call_or_disable_sink(kTensorBoard, [&] {
      sinks_[kTensorBoard] = open_tensorboard(destination_.directory / event_file_,
                                              validated_step < 0 && step == 0 ? 0 : step + 1);
    });
  }
  if (LogOptions::Wandb wandb = options.wandb; !wandb.project.empty()) {
    if (wandb.name.empty()) wandb.name = (io::Path(destination_.url) / "").parent_path().filename();
    call_or_disable_sink(kWandb,
                         [&] { sinks_[kWandb] = open_wandb(wandb, destination_.directory); });
  }
}

void MetricsLogger::call_or_disable_sink(const std::string& sink_name,
                                         const std::function<void()>& call) {
  try {
    call();
  } catch (const std::exception& error) {
    spdlog::warn("{} has failed, and the run continues without it: {}", sink_name, error.what());
    sinks_[sink_name].reset();
  }
}

void MetricsLogger::write_to_sinks(const std::function<void(Sink&)>& call) {
  for (const auto& [name, sink] : sinks_) {
    if (sink != nullptr) call_or_disable_sink(name, [&] { call(*sink); });
  }
}

void MetricsLogger::log_step(const Json& record, const PhaseSeconds& phases,
                             const std::string& contribution_stats) {
  Json timing = {{"step", record["step"]}};
  for (const auto& [phase, seconds] : phases) timing[phase] = std::round(seconds * 1e6) / 1e6;
  metrics_.append(record);
  timing_.append(timing);
  if (std::chrono::steady_clock::now() >= next_stats_write_time_)
    write_contribution_stats(contribution_stats);

  Scalars scalars;
  append_scalars("train", record, scalars);
  append_scalars("seconds", timing, scalars);
  write_to_sinks([&](Sink& sink) { sink.log_scalars(record["step"], scalars); });
}

void MetricsLogger::log_validation(int64_t step, const Json& results) {
  Json record = {{"step", step}, {"sets", Json::object()}};
  record.update(results);
  validations_.append(record);

  Scalars scalars;
  for (const Json& kind : results) {
    for (const auto& [name, metrics] : kind.items())
      append_scalars("eval/" + name, metrics, scalars);
  }
  write_to_sinks([&](Sink& sink) { sink.log_scalars(step, scalars); });
}

void MetricsLogger::log_text(int64_t step, const std::string& text) {
  samples_.append({{"step", step}, {"text", text}});
  write_to_sinks([&](Sink& sink) { sink.log_text(step, text); });
}

void MetricsLogger::log_images(int64_t step, const io::Image& image_grid) {
  const std::string file = std::format("{}/step-{}.png", kImagesDirectory, step);
  io::make_directories(destination_.directory / kImagesDirectory);
  io::write_png(destination_.directory / file, image_grid);
  destination_.upload(file);
  samples_.append({{"step", step}, {"picture", file}});
  write_to_sinks([&](Sink& sink) {
    sink.log_image(step, image_grid,
                   absolute(io::resolve_descriptor_path(destination_.directory / file)));
  });
}

void MetricsLogger::write_contribution_stats(const std::string& contribution_stats) {
  if (!contribution_stats.empty())
    io::write_file(destination_.directory / kSwarmFile, contribution_stats + '\n');
  next_stats_write_time_ = std::chrono::steady_clock::now() + std::chrono::seconds(5);
}

void MetricsLogger::sync(const std::string& contribution_stats) {
  write_contribution_stats(contribution_stats);
  for (StepLog* log : {&metrics_, &timing_, &validations_, &samples_}) log->sync();
  for (const std::string& file : kLogFiles) {
    if (exists(destination_.directory / file)) destination_.upload(file);
  }
  if (sinks_[kTensorBoard] != nullptr)
    call_or_disable_sink(kTensorBoard, [&] { destination_.upload(event_file_); });
}

}  // namespace tandem::logging
