#include "tandem/io/run_files.h"

#include <algorithm>
#include <charconv>
#include <fstream>
#include <set>

#include <nlohmann/json.hpp>

#include "tandem/core/error.h"

namespace tandem::io {
namespace {

constexpr std::string_view kRunEntryNames[] = {"metrics.jsonl",   "validation.jsonl",
                                               "timing.jsonl",    "samples.jsonl",
                                               "swarm.json",      "wandb.id",
                                               "recipe.yaml",     "samples",
                                               "tensorboard",     "wandb",
                                               kExportRecordFile, "model",
                                               "adapter",         "best",
                                               "lora-base",       "checkpoints"};

bool is_accessible(const Path& path) {
  std::error_code error;
  return std::filesystem::exists(path, error);
}

std::set<int64_t> list_checkpoint_steps(const Path& directory) {
  std::set<int64_t> steps;
  std::error_code error;
  for (const auto& entry : std::filesystem::directory_iterator(directory / "checkpoints", error)) {
    const auto step = parse_checkpoint_step(entry.path().filename());
    if (step && is_accessible(entry.path() / "state.json")) steps.insert(*step);
  }
  return steps;
}

// The integer at `pointer` in a JSON file, if both exist.
std::optional<int64_t> read_integer(const Path& file, const std::string& pointer) {
  if (!is_accessible(file)) return std::nullopt;
  const nlohmann::json root = read_json(file);
  const nlohmann::json::json_pointer location(pointer);
  if (!root.contains(location) || !root[location].is_number_integer()) return std::nullopt;
  return root[location].get<int64_t>();
}

}  // namespace

std::span<const std::string_view> get_run_entry_names() { return kRunEntryNames; }

bool is_run_directory(const Path& directory) {
  if (!list_checkpoint_steps(directory).empty()) return true;
  if (!is_accessible(directory / kRunLockFile)) return false;
  std::string first_line;
  std::getline(std::ifstream(directory / "recipe.yaml"), first_line);
  return first_line.starts_with("# Tandem ");
}

bool is_run_file(const Path& path) {
  Path parent = ".";
  for (const Path& component : path) {
    const std::string& name = component.native();
    const bool is_run_entry = std::ranges::contains(kRunEntryNames, name) ||
                              name == "report.html" || name.starts_with("previous-") ||
                              name.ends_with("partial");
    if (is_run_entry && is_run_directory(parent)) return true;
    parent /= component;
  }
  return false;
}

Path get_checkpoint_entry(int64_t step) {
  return Path("checkpoints") / std::format("step-{}", step);
}

std::optional<int64_t> parse_checkpoint_step(const std::string& name) {
  int64_t step = 0;
  std::from_chars(name.data() + name.find('-') + 1, name.data() + name.size(), step);
  return name == get_checkpoint_entry(step).filename() ? std::optional(step) : std::nullopt;
}

std::optional<Path> find_run_model(const Path& directory, CheckpointChoice choice) {
  const std::set<int64_t> steps = list_checkpoint_steps(directory);
  if (steps.empty()) {
    if (choice != CheckpointChoice::kAuto) {
      throw UserError("{} has no checkpoints to choose from; pass a run's directory",
                      directory.string());
    }
    const bool has_only_export = is_accessible(directory / "model" / "config.json") &&
                                 !is_accessible(directory / "config.json");
    return has_only_export ? std::optional(directory / "model") : std::nullopt;
  }
  const int64_t last_step = *steps.rbegin();
  Path last = directory / get_checkpoint_entry(last_step);
  if (choice == CheckpointChoice::kLast) return last;
  if (choice == CheckpointChoice::kBest) {
    const auto best_step = read_integer(last / "state.json", "/state/best_step");
    if (best_step && steps.contains(*best_step))
      return directory / get_checkpoint_entry(*best_step);
    throw UserError("{} has no best checkpoint, which needs validation and checkpoint.keep_best",
                    directory.string());
  }
  const Path record = directory / kExportRecordFile;
  if (read_integer(record, "/last_step") != last_step) return last;
  const int64_t step = read_integer(record, "/step").value_or(last_step);
  return directory / (steps.contains(step) ? get_checkpoint_entry(step) : "model");
}

}  // namespace tandem::io
