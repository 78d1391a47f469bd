#include "tandem/optim/schedule.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace tandem::optim {
namespace {

using enum ScheduleOptions::Name;

double compute_cosine_decay(double progress) {
  return (1 + std::cos(std::numbers::pi * progress)) / 2;
}

// The interpolation factor between `end_lr` (0) and the peak learning rate (1).
double compute_decay_factor(const ScheduleOptions& options, double completed_steps, double warmup,
                            double total_steps) {
  if (completed_steps >= total_steps) return 0;
  const double progress = (completed_steps - warmup) / (total_steps - warmup);
  switch (options.name) {
    case kLinear:
      return 1 - progress;
    case kPolynomial:
      return std::pow(1 - progress, options.power);
    case kWarmupStableDecay:
      return std::min(1.0,
                      (total_steps - completed_steps) /
                          std::min(options.decay_fraction * total_steps, total_steps - warmup));
    default:
      return compute_cosine_decay(std::fmod(options.cycles * progress, 1));
  }
}

double apply_reductions(const ScheduleOptions& options, double lr, int64_t reduction_count) {
  constexpr double kMinReduction = 1e-8;
  for (; reduction_count > 0; --reduction_count) {
    const double lower = std::max(lr * options.factor, options.end_lr);
    if (lr - lower <= kMinReduction) break;
    lr = lower;
  }
  return lr;
}

}  // namespace

void ScheduleOptions::register_options(Options& options) {
  options.add_choice("schedule.name", name,
                     {{"cosine", kCosine},
                      {"linear", kLinear},
                      {"constant", kConstant},
                      {"cosine_with_restarts", kCosineWithRestarts},
                      {"polynomial", kPolynomial},
                      {"inverse_sqrt", kInverseSqrt},
                      {"warmup_stable_decay", kWarmupStableDecay},
                      {"plateau", kPlateau}},
                     "How the learning rate decays after the warm-up.");
  options
      .add("schedule.warmup", warmup,
           "Optimizer steps over which the learning rate increases from 0. Auto: 5% of the "
           "schedule, at most 2,000.")
      .at_least(0);
  options
      .add("schedule.steps", steps,
           "Optimizer steps, including the warm-up, after which the learning rate stays at "
           "`end_lr`. Auto: the run's length.")
      .at_least(1);
  options.add("schedule.end_lr", end_lr, "The final learning rate.").at_least(0);
  options.add("schedule.cycles", cycles, "The number of cycles of `cosine_with_restarts`.")
      .at_least(1);
  options.add("schedule.power", power, "The exponent of `polynomial`.").above(0);
  options
      .add("schedule.decay_share", decay_fraction,
           "The final fraction of the schedule, over which `warmup_stable_decay` decays linearly.")
      .above(0)
      .at_most(1);
  options.add("schedule.factor", factor, "`plateau`: the factor of each learning rate reduction.")
      .above(0)
      .below(1);
  options
      .add("schedule.patience", patience,
           "`plateau`: consecutive validations without improvement allowed before a reduction.")
      .at_least(0);
  options
      .add("schedule.threshold", threshold,
           "`plateau`: the minimum decrease in loss that counts as an improvement.")
      .at_least(0);
  options.add_choice("schedule.threshold_mode", relative_threshold, {{"rel", true}, {"abs", false}},
                     "`plateau`: whether `threshold` is a fraction of the best loss, or in nats.");
  options.add("schedule.cooldown", cooldown, "`plateau`: validations to ignore after a reduction.")
      .at_least(0);
}

std::map<std::string, std::string> ScheduleOptions::get_unused_options() const {
  std::map<std::string, std::string> reasons;
  if (name == kConstant || name == kInverseSqrt || name == kPlateau) {
    reasons["schedule.steps"] = "this schedule has no end";
  }
  const auto mark_unused_unless = [&](Name required_name, const std::string& name_string,
                                      const Strings& keys) {
    if (name == required_name) return;
    for (const std::string& key : keys)
      reasons["schedule." + key] = "it needs schedule.name: " + name_string;
  };
  mark_unused_unless(kCosineWithRestarts, "cosine_with_restarts", {"cycles"});
  mark_unused_unless(kPolynomial, "polynomial", {"power"});
  mark_unused_unless(kWarmupStableDecay, "warmup_stable_decay", {"decay_share"});
  mark_unused_unless(kPlateau, "plateau",
                     {"factor", "patience", "threshold", "threshold_mode", "cooldown"});
  return reasons;
}

int64_t get_default_warmup(int64_t steps) { return std::min<int64_t>(steps / 20, 2000); }

void PlateauState::observe(const ScheduleOptions& options, double loss) {
  double improvement_limit = INFINITY;
  if (best) {
    improvement_limit =
        options.relative_threshold ? *best * (1 - options.threshold) : *best - options.threshold;
  }
  if (loss < improvement_limit) best = loss;
  bad_validation_count = loss < improvement_limit || cooldown > 0 ? 0 : bad_validation_count + 1;
  if (cooldown > 0) --cooldown;
  if (bad_validation_count > options.patience)
    *this = {.best = best, .cooldown = options.cooldown, .reduction_count = reduction_count + 1};
}

double compute_learning_rate(const ScheduleOptions& options, double peak_lr,
                             SchedulePosition position) {
  const double warmup = options.warmup.value();
  if (position.completed_steps < warmup) return peak_lr * position.completed_steps / warmup;
  if (options.name == kConstant) return peak_lr;
  if (options.name == kPlateau) return apply_reductions(options, peak_lr, position.reduction_count);
  if (options.name == kInverseSqrt) {
    const double timescale = warmup > 0 ? warmup : 10000;
    return std::max(
        options.end_lr,
        peak_lr / std::sqrt((position.completed_steps - warmup + timescale) / timescale));
  }
  return options.end_lr + (peak_lr - options.end_lr) *
                              compute_decay_factor(options, position.completed_steps, warmup,
                                                   options.steps.value_or(position.total_steps));
}

double compute_relative_step_lr(double peak_lr, int64_t step_number, bool warmup_init) {
  return std::min(
      {peak_lr, 1 / std::sqrt(step_number), warmup_init ? 1e-6 * step_number : peak_lr});
}

}  // namespace tandem::optim
