#include "tandem/eval/loss.h"

#include <ATen/core/grad_mode.h>

#include "tandem/ops/parallel/collectives.h"

namespace tandem::eval {

void to_json(nlohmann::ordered_json& json, const MeanLoss& mean) {
  json = {{"loss", mean.loss}, {"perplexity", mean.perplexity()}, {"tokens", mean.target_count}};
  for (const auto& [name, accuracy] : mean.accuracies) json[name] = accuracy;
}

Strings get_loss_metric_names(const objectives::Objective& objective) {
  Strings names = objective.get_accuracy_names();
  names.insert(names.begin(), {"loss", "perplexity"});
  return names;
}

std::optional<MeanLoss> measure_loss(const models::Model& model,
                                     const objectives::Objective& objective,
                                     const data::EvalSubset& subset, int64_t batch_size,
                                     const std::function<bool()>& should_stop,
                                     const distributed::ProcessGroup& group) {
  const at::NoGradGuard no_grad;
  const Strings accuracy_names = objective.get_accuracy_names();
  enum : uint8_t { kLoss, kTargetCount, kCorrectCount, kLabelCount, kCorrectLabelCount, kSumCount };
  const at::Tensor sums = model.parameters().master().new_zeros({kSumCount}, at::kDouble);
  for (int64_t index = group.rank(); index < subset.size();) {
    if (should_stop && should_stop()) return std::nullopt;
    std::vector<data::PackedSequence> sequences;
    while (index < subset.size() && std::ssize(sequences) < batch_size) {
      sequences.push_back(subset.get_sequence(index));
      index += group.size();
    }
    const models::Batch batch = models::make_batch(sequences, model.device());
    if (batch.targets.size() == 0) continue;
    const objectives::BatchLoss loss =
        objective.compute_loss(model, batch, {batch.rows}, objectives::kUnitScales);
    sums[kLoss].add_(loss.sums[0]);
    sums[kTargetCount].add_(batch.targets.size());
    if (!accuracy_names.empty()) sums[kCorrectCount].add_(loss.compute_correct_mask().sum());
    if (loss.labels) {
      sums[kLabelCount].add_(loss.labels->per_target.numel());
      sums[kCorrectLabelCount].add_(loss.labels->compute_correct_mask().sum());
    }
  }
  const at::Tensor totals = ops::all_reduce(sums, group).cpu();
  const double* total_values = totals.data_ptr<double>();
  MeanLoss mean{total_values[kLoss] / total_values[kTargetCount],
                static_cast<int64_t>(total_values[kTargetCount])};
  if (!accuracy_names.empty())
    mean.accuracies.emplace_back(accuracy_names[0],
                                 total_values[kCorrectCount] / total_values[kTargetCount]);
  if (total_values[kLabelCount] > 0)
    mean.accuracies.emplace_back(accuracy_names.at(1),
                                 total_values[kCorrectLabelCount] / total_values[kLabelCount]);
  return mean;
}

}  // namespace tandem::eval
