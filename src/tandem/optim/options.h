#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "tandem/core/options.h"

namespace tandem::optim {

// The `optimizer` section of a recipe.
struct OptimizerOptions {
  enum class Name { kAdamW, kAdafactor, kLamb, kMuon };
  enum class LrScaling { kMatchAdamW, kOriginal };

  Name name = Name::kAdamW;
  std::optional<double> lr;
  double beta1 = 0.9, beta2 = 0.999;
  std::optional<double> eps;
  double weight_decay = 0.01;
  std::optional<double> requested_clip_norm;
  double clip_norm = 1;  // set by `resolve_defaults`
  double clip_value = 0;
  int64_t bits = 32;

  // Adafactor options. The schedule applies the first two.
  bool relative_step = false, warmup_init = false, scale_parameter = false;
  // LAMB options.
  double clamp = 10000;
  bool debias = true;
  // Muon options.
  double momentum = 0.95;
  LrScaling lr_scaling = LrScaling::kMatchAdamW;
  std::optional<double> adamw_lr;

  void register_options(Options& options);
  // The options that have no effect with the other settings, each with the reason.
  std::map<std::string, std::string> get_unused_options() const;
  // Replaces `auto` values with the defaults for a model of `hidden_size`.
  void resolve_defaults(bool pretrained, int64_t hidden_size);

  double get_epsilon() const;
};

}  // namespace tandem::optim
