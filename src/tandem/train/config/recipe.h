#pragma once

#include <optional>
#include <string>

#include "tandem/checkpoint/checkpoints.h"
#include "tandem/core/options.h"
#include "tandem/data/options.h"
#include "tandem/distributed/options.h"
#include "tandem/logging/options.h"
#include "tandem/models/lora.h"
#include "tandem/optim/optimizer.h"
#include "tandem/optim/schedule.h"
#include "tandem/runtime/device.h"
#include "tandem/train/config/eval_options.h"
#include "tandem/train/config/swarm_options.h"

namespace tandem::train {

struct ModelOptions {
  std::string from, config, image_tokenizer;
  // Overrides of config.json entries. Each has one unparsed scalar, or none for null.
  NamedStrings set;
  std::optional<double> dropout;
  Strings special_tokens, freeze;
  runtime::Precision export_precision = runtime::Precision::kAuto;
};

struct TrainOptions {
  std::optional<int64_t> steps, tokens;
  std::optional<double> epochs;
  // The option `train.batch`, and the value in effect. `set_batch_size` sets both.
  std::optional<int64_t> requested_batch_size;
  int64_t batch_size = 8;
  std::optional<int64_t> micro_batch_size;
  enum class Recompute { kAuto, kOn, kOff } recompute = Recompute::kAuto;
  std::optional<double> memory_gib;  // GiB
  runtime::Precision precision = runtime::Precision::kAuto;
  runtime::DeviceKind device = runtime::DeviceKind::kAuto;
  bool tf32 = false;
  std::optional<bool> cuda_graphs;
  std::optional<int64_t> threads;
  int64_t seed = 0;
  int64_t max_consecutive_skips = 10;

  void set_batch_size(int64_t sequence_count) {
    requested_batch_size = batch_size = sequence_count;
  }
};

struct StartOptions {
  std::string from;
  Strings reset;

  bool resets(const std::string& component) const;
};

struct FirstStageOptions {
  double fraction = 0;
  std::optional<int64_t> batch_size, sequence_length;
  bool scale_lr = true;
};

struct Recipe {
  ModelOptions model;
  models::LoraOptions lora;
  StartOptions start;
  std::string tokenizer;
  data::DataOptions data;
  TrainOptions train;
  FirstStageOptions first_stage;
  optim::OptimizerOptions optimizer;
  optim::ScheduleOptions schedule;
  tandem::distributed::ParallelOptions parallel;
  tandem::train::SwarmOptions swarm;
  EvalOptions eval;
  checkpoint::CheckpointOptions checkpoint;
  logging::LogOptions log;
  struct {
    std::string prompt;
    int64_t tokens = 0, images = 0;
  } sample;
  std::string output;

  // The recipe's path, for error messages.
  std::string source;
  // The training data's entry in the RunFingerprint of the run that this one continues, if any.
  std::string stored_data_fingerprint;

  // Returns the option registry, bound to this object's fields.
  Options bind_options();

  // Returns the YAML that a run records: every value, without the passwords and query strings of
  // URLs.
  std::string to_redacted_yaml() const;

  // Throws UserError with the text "SOURCE: MESSAGE".
  [[noreturn]] void throw_config_error(const std::string& message) const;
};

optim::ShardingConfig get_sharding_config(const Recipe& recipe,
                                          const distributed::DeviceMesh& mesh);
// Returns the dtype of gradient communication.
c10::ScalarType get_reduce_dtype(const Recipe& recipe);

// Reads the file `path`, unless it is empty, and then applies the `key.path=value` overrides.
// Validates each value and their combinations; each command checks for the options that it
// requires.
Recipe load_recipe(const std::string& path, const Strings& overrides);

// Like `load_recipe`, from the text `yaml`. `path` is used for `$RECIPE_DIR` and in messages.
Recipe parse_recipe(const std::string& yaml, const std::string& path, const Strings& overrides);

}  // namespace tandem::train
