#include "tandem/tools/report/report_data.h"

#include <simdjson.h>

#include <nlohmann/json.hpp>

#include "tandem/core/error.h"
#include "tandem/core/strings.h"
#include "tandem/io/decompressing_reader.h"
#include "tandem/io/remote.h"
#include "tandem/logging/files.h"
#include "tandem/tools/report/series.h"

namespace tandem::report {
namespace {

using Json = nlohmann::ordered_json;
using Record = simdjson::dom::object;

class RunFiles {
 public:
  explicit RunFiles(const std::string& run) : directory_(io::expand_home(run)) {
    if (!io::is_url(run)) return;
    for (auto& entry : io::RemoteFinder().find(run)) {
      io::RemoteFile& file = entry.file;
      remote_.emplace(io::Path(file.name).lexically_relative(directory_), std::move(file));
    }
  }

  // The local path of the file `name`, downloaded if necessary.
  std::optional<io::Path> find(const std::string& name) const {
    if (const auto file = remote_.find(name); file != remote_.end()) return file->second.fetch({});
    return is_regular_file(directory_ / name) ? std::optional(directory_ / name) : std::nullopt;
  }

  // An incomplete last line is skipped: it is still being written, or was truncated by a crash.
  void for_each_record(const std::string& name,
                       const std::function<void(int64_t step, Record)>& callback) const {
    const auto path = find(name);
    if (!path) return;
    io::DecompressingReader reader(*path);
    simdjson::dom::parser parser;
    std::string text;
    int64_t line_number = 0;
    for (bool has_more = true; has_more;) {
      constexpr size_t kBlockSize = 1 << 20, kMaxLineSize = 64 << 20;
      has_more = reader.append_to(text, kBlockSize) > 0;
      if (text.size() > kMaxLineSize)
        throw UserError("{}:{} is over {}", path->string(), line_number + 1,
                        format_bytes(kMaxLineSize));
      if (!has_more) text += '\n';
      size_t start = 0;
      for (size_t end = 0; (end = text.find('\n', start)) != std::string::npos; start = end + 1) {
        ++line_number;
        if (text.find_first_not_of(" \t\r", start) == end) continue;
        try {
          const Record record = parser.parse(&text[start], end - start);
          callback(record["step"], record);
        } catch (const simdjson::simdjson_error& error) {
          if (has_more)
            throw UserError("{}:{} is not a valid log record: {}", path->string(), line_number,
                            error.what());
        }
      }
      text.erase(0, start);
    }
  }

 private:
  io::Path directory_;
  std::map<io::Path, io::RemoteFile> remote_;
};

struct MetricSeriesMap {
  void add(const std::string& prefix, int64_t step, Record record) {
    for (const auto [key, value] : record) {
      if (!value.is_number() || key == "step") continue;
      if (series.size() >= kMaxMetricCount)
        throw UserError("a run's logs have over {} different metrics", kMaxMetricCount);
      const std::string name = prefix + std::string(key);
      series[name].add(step, value);
      latest[name] = value;
    }
  }

  static constexpr size_t kMaxMetricCount = 4096;
  std::map<std::string, Series> series;
  std::map<std::string, double> latest;
};

// Up to eight samples, evenly spaced over the run and including the last.
Json select_samples(const RunFiles& files) {
  constexpr int64_t kMaxSampleCount = 8;
  int64_t remaining_count = 0;
  files.for_each_record(logging::kSamplesFile, [&](int64_t, Record) { ++remaining_count; });
  const int64_t stride = (remaining_count + kMaxSampleCount - 1) / kMaxSampleCount;
  Json samples = Json::array();
  files.for_each_record(logging::kSamplesFile, [&](int64_t step, Record record) {
    --remaining_count;
    if (remaining_count < 0 || remaining_count % stride != 0) return;
    if (std::string_view text; record["text"].get(text) == simdjson::SUCCESS) {
      samples.push_back({{"step", step}, {"text", text}});
    } else if (const auto png =
                   files.find(std::format("{}/step-{}.png", logging::kImagesDirectory, step))) {
      samples.push_back({{"step", step}, {"png", to_base64(io::read_file(*png))}});
    }
  });
  return samples;
}

}  // namespace

Json build_report_data(const std::string& run) {
  const RunFiles files(run);
  if (!files.find(logging::kMetricsFile)) {
    throw UserError("{} has no {}; pass the `output` directory of a run that has started",
                    io::redact_url(run), logging::kMetricsFile);
  }
  MetricSeriesMap training, evaluation;
  int64_t last_step = 0, skipped_step_count = 0;
  files.for_each_record(logging::kMetricsFile, [&](int64_t step, Record record) {
    training.add("", last_step = step, record);
    skipped_step_count += record["skipped"].error() == simdjson::SUCCESS ? 1 : 0;
  });
  files.for_each_record(logging::kValidationFile, [&](int64_t step, Record record) {
    for (const auto [kind, results_by_name] : record) {
      if (!results_by_name.is_object()) continue;
      for (const auto [name, metrics] : Record(results_by_name))
        evaluation.add(std::string(name) + '.', step, metrics);
    }
  });
  Json report_data = {{"name", io::redact_url(run)},
                      {"step", last_step},
                      {"skipped", skipped_step_count},
                      {"samples", select_samples(files)}};
  for (const auto& [key, series_map] :
       {std::pair("training", &training), {"evaluation", &evaluation}}) {
    Json& section = report_data[key] = Json::object();
    for (const auto& [name, series] : series_map->series)
      section[name] = {{"points", series.to_json_points()}, {"latest", series_map->latest[name]}};
  }
  Json& seconds = report_data["seconds"] = Json::object();
  files.for_each_record(logging::kTimingFile, [&](int64_t, Record record) {
    for (const auto [phase, value] : record) {
      if (phase != "step" && seconds.size() < MetricSeriesMap::kMaxMetricCount)
        seconds[phase] = seconds.value(phase, 0.0) + static_cast<double>(value);
    }
  });
  if (const auto recipe = files.find(logging::kRecipeFile))
    report_data["recipe"] =
        logging::get_redacted_values(io::read_file(*recipe, kMaxYamlBytes), *recipe);
  if (const auto contribution_stats_path = files.find(logging::kSwarmFile))
    report_data["swarm"] = io::read_json(*contribution_stats_path)["names"];
  return report_data;
}

}  // namespace tandem::report
