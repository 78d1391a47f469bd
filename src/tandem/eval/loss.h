#pragma once

#include <cmath>
#include <functional>
#include <optional>

#include "tandem/data/sampling/dataset.h"
#include "tandem/objectives/objective.h"

namespace tandem::eval {

struct MeanLoss {
  double loss;  // in nats per target
  int64_t target_count;
  // See Objective::get_accuracy_names.
  std::vector<std::pair<std::string, double>> accuracies;

  double perplexity() const { return std::exp(loss); }
};

// Writes {loss, perplexity, tokens}, and the accuracies.
void to_json(nlohmann::ordered_json& json, const MeanLoss& mean);

// The keys written by `to_json` that can select the best checkpoint.
Strings get_loss_metric_names(const objectives::Objective& objective);

// Returns the mean loss over all targets of `subset`, in batches of `batch_size` sequences and with
// dropout off. Returns nullopt if `should_stop`, which is polled between batches, returns true.
// Sequences are assigned round-robin to the ranks of `group`, and each rank gets the result;
// `should_stop` must return the same value on all of them.
std::optional<MeanLoss> measure_loss(const models::Model& model,
                                     const objectives::Objective& objective,
                                     const data::EvalSubset& subset, int64_t batch_size,
                                     const std::function<bool()>& should_stop = {},
                                     const distributed::ProcessGroup& group = {});

}  // namespace tandem::eval
