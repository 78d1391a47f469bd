#include "tandem/objectives/masked_lm.h"

namespace tandem::objectives {
namespace {

class MaskedLmObjective final : public Objective {
 public:
  using Objective::Objective;

  std::string format_segment(const SegmentFormatter& formatter,
                             const Segment& segment) const override {
    std::string text = formatter.format_masked(segment);
    const int32_t label = segment.sequence.labels[segment.index];
    if (label != data::kIgnoreIndex) text += label == 0 ? " ⟦in order⟧" : " ⟦swapped⟧";
    return text;
  }

  BatchLoss compute_loss(const models::Model& model, const models::Batch& batch,
                         const models::Context& context, const LossScales& scales) const override {
    const models::Predictions predictions = model.predict(batch, context);
    ops::Loss token_loss =
        compute_cross_entropy(predictions.targets, batch.targets, scales[Normalizer::kTarget]);
    if (!predictions.labels) return make_batch_loss(token_loss, {token_loss.z.new_zeros({})});

    const ops::Loss order_loss = compute_cross_entropy(*predictions.labels, batch.labels->values,
                                                       scales[Normalizer::kLabel]);
    token_loss.scaled_loss = token_loss.scaled_loss.add(order_loss.scaled_loss);
    BatchLoss loss = make_batch_loss(token_loss, {order_loss.per_target});
    loss.labels = order_loss;
    return loss;
  }

  std::vector<LossTerm> get_loss_terms(const models::Model& /*model*/) const override {
    return {{.name = "order_loss", .normalizer = Normalizer::kLabel, .weight = 1}};
  }

  Strings get_accuracy_names() const override {
    return options_.sentence_order ? Strings{"accuracy", "order_accuracy"} : Strings{"accuracy"};
  }

  void update_config(models::Config& config, const tokenizer::Tokenizer& tokenizer) const override {
    config.set("bos_token_id", tokenizer.find_token_id("[CLS]").value());
  }
};

}  // namespace

std::unique_ptr<const Objective> make_masked_lm_objective(const data::DataOptions& options) {
  return std::make_unique<MaskedLmObjective>(options);
}

}  // namespace tandem::objectives
