#pragma once

#include <optional>

#include "tandem/core/options.h"

namespace tandem::optim {

// The `schedule` section of a recipe.
struct ScheduleOptions {
  enum class Name {
    kCosine,
    kLinear,
    kConstant,
    kCosineWithRestarts,
    kPolynomial,
    kInverseSqrt,
    kWarmupStableDecay,
    kPlateau
  };

  Name name = Name::kCosine;
  std::optional<int64_t> warmup, steps;
  double end_lr = 0;
  int64_t cycles = 1;
  double power = 1;
  double decay_fraction = 0.2;

  // Options of the plateau schedule.
  double factor = 0.1, threshold = 1e-4;
  bool relative_threshold = true;
  int64_t patience = 10, cooldown = 0;

  void register_options(Options& options);
  // The options that have no effect with the other settings, each with the reason.
  std::map<std::string, std::string> get_unused_options() const;
};

int64_t get_default_warmup(int64_t steps);

// The state of torch's ReduceLROnPlateau.
struct PlateauState {
  std::optional<double> best;
  int64_t bad_validation_count = 0, cooldown = 0, reduction_count = 0;

  void observe(const ScheduleOptions& options, double loss);
};

// A run's position in its schedule.
struct SchedulePosition {
  int64_t completed_steps, total_steps;  // optimizer steps
  int64_t reduction_count = 0;           // of the plateau schedule
};

// The learning rate of the next optimizer step, as in transformers' schedules: a warm-up starts
// from 0. `options.warmup` must be set.
double compute_learning_rate(const ScheduleOptions& options, double peak_lr,
                             SchedulePosition position);

// Adafactor's relative-step schedule, for `step_number` counted from 1.
double compute_relative_step_lr(double peak_lr, int64_t step_number, bool warmup_init);

}  // namespace tandem::optim
