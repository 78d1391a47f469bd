#include "tandem/optim/options.h"

#include <algorithm>

namespace tandem::optim {

void OptimizerOptions::register_options(Options& options) {
  using enum Name;
  options.add_choice(
      "optimizer.name", name,
      {{"adamw", kAdamW}, {"adafactor", kAdafactor}, {"lamb", kLamb}, {"muon", kMuon}},
      "The update rule.");
  options
      .add("optimizer.lr", lr,
           "The peak learning rate. Auto, for AdamW: 5e-5 with `model.from`, else 0.5 / hidden "
           "size, at most 3e-3.")
      .at_least(0);
  options.add("optimizer.beta1", beta1, "The decay rate of the first moment.").at_least(0).below(1);
  options.add("optimizer.beta2", beta2, "The decay rate of the second moment.")
      .at_least(0)
      .below(1);
  options
      .add("optimizer.eps", eps,
           "Added to the square root of the second moment. Auto: 1e-8, or 1e-6 for LAMB. Adafactor "
           "adds 1e-30 to the squared gradient.")
      .at_least(1e-30);
  options
      .add("optimizer.weight_decay", weight_decay,
           "Decoupled weight decay of matrices and embeddings. Norm weights and biases have none.")
      .at_least(0);
  options
      .add("optimizer.clip_norm", requested_clip_norm,
           "The maximum gradient norm; 0 for no limit. Auto: 1, or 0 with `clip_value`.")
      .at_least(0);
  options
      .add(
          "optimizer.clip_value", clip_value,
          "The maximum magnitude of each gradient element, instead of `clip_norm`; 0 for no limit.")
      .at_least(0);
  options.add_choice("optimizer.bits", bits, {{"32", 32}, {"8", 8}},
                     "Bits per value in the moments of large hidden matrices.");
  options.add("optimizer.scale_parameter", scale_parameter,
              "Adafactor: multiply the learning rate by each tensor's root mean square.");
  options.add(
      "optimizer.relative_step", relative_step,
      "Adafactor: instead of a schedule, use a learning rate of 1 / sqrt(step), at most `lr`.");
  options.add("optimizer.warmup_init", warmup_init,
              "Adafactor, with `relative_step`: limit the learning rate to 1e-6 x step.");
  options.add("optimizer.clamp", clamp, "LAMB: the maximum weight norm in the trust ratio.")
      .above(0);
  options.add("optimizer.debias", debias,
              "LAMB: apply Adam's bias correction to the learning rate.");
  options.add("optimizer.momentum", momentum, "Muon: the decay rate of the first moment.")
      .at_least(0)
      .below(1);
  options.add_choice(
      "optimizer.lr_scaling", lr_scaling,
      {{"match_rms_adamw", LrScaling::kMatchAdamW}, {"original", LrScaling::kOriginal}},
      "Muon: how a matrix's shape scales the learning rate, as in `torch.optim.Muon`.");
  options
      .add("optimizer.adamw_lr", adamw_lr,
           "Muon: the peak learning rate of embeddings, heads, norm weights and biases. Auto: "
           "`lr`, or AdamW's default with the `original` scaling.")
      .at_least(0);
}

std::map<std::string, std::string> OptimizerOptions::get_unused_options() const {
  std::map<std::string, std::string> reasons;
  const auto mark_unused_if = [&](bool condition, const Strings& keys, const char* reason) {
    for (const std::string& key : condition ? keys : Strings())
      reasons["optimizer." + key] = reason;
  };
  mark_unused_if(!relative_step, {"warmup_init"}, "it needs optimizer.relative_step");
  mark_unused_if(name == Name::kAdafactor, {"beta1", "beta2", "bits"},
                 "Adafactor has no such moments");
  mark_unused_if(name != Name::kAdafactor, {"scale_parameter", "relative_step", "warmup_init"},
                 "it needs optimizer.name: adafactor");
  mark_unused_if(name != Name::kLamb, {"clamp", "debias"}, "it needs optimizer.name: lamb");
  mark_unused_if(name != Name::kMuon, {"momentum", "lr_scaling", "adamw_lr"},
                 "it needs optimizer.name: muon");
  return reasons;
}

void OptimizerOptions::resolve_defaults(bool pretrained, int64_t hidden_size) {
  // From scratch, this is close to GPT-3's learning rates at hidden sizes 768 and 4,096.
  const double default_adamw_lr = pretrained ? 5e-5 : std::min(3e-3, 0.5 / hidden_size);
  if (relative_step) {
    lr = lr.value_or(1e-2);
  } else if (name == Name::kLamb || scale_parameter) {
    // These learning rates are relative to each tensor's norm.
    lr = lr.value_or(pretrained ? 1e-3 : 1e-2);
  } else if (lr_scaling == LrScaling::kOriginal) {
    lr = lr.value_or(pretrained ? 5e-4 : 2e-2);
    adamw_lr = adamw_lr.value_or(*lr > 0 ? default_adamw_lr : 0);
  } else {
    lr = lr.value_or(default_adamw_lr);
  }
  eps = get_epsilon();
  requested_clip_norm = clip_norm = requested_clip_norm.value_or(clip_value > 0 ? 0 : 1);
}

double OptimizerOptions::get_epsilon() const {
  if (name == Name::kAdafactor) return eps.value_or(1e-30);
  return eps.value_or(name == Name::kLamb ? 1e-6 : 1e-8);
}

}  // namespace tandem::optim
