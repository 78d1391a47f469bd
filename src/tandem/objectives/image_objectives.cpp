#include "tandem/objectives/image_objectives.h"

#include "tandem/models/image_model.h"

namespace tandem::objectives {
namespace {

class CaptionedImageObjective final : public Objective {
 public:
  using Objective::Objective;

  std::string format_segment(const SegmentFormatter& formatter,
                             const Segment& segment) const override {
    const int64_t caption_length = std::ranges::count(segment.sequence.token_types, 0);
    return formatter.format_tokens(segment.inputs.first(caption_length)) + " ⟦image tokens⟧";
  }

  BatchLoss compute_loss(const models::Model& model, const models::Batch& batch,
                         const models::Context& context, const LossScales& scales) const override {
    const models::Predictions predictions = model.predict(batch, context);
    const double image_weight = get_target_weight(model);
    ops::Loss image_loss = compute_cross_entropy(predictions.targets, batch.targets,
                                                 scales[Normalizer::kTarget] * image_weight);
    const ops::Loss text_loss =
        compute_cross_entropy(predictions.labels.value(), batch.labels->values,
                              scales[Normalizer::kLabel] * (1 - image_weight));
    image_loss.scaled_loss = image_loss.scaled_loss.add(text_loss.scaled_loss);
    return make_batch_loss(image_loss, {image_loss.per_target, text_loss.per_target});
  }

  double get_target_weight(const models::Model& model) const override {
    return dynamic_cast<const models::ImageGenerator&>(model).get_image_loss_weight();
  }

  std::vector<LossTerm> get_loss_terms(const models::Model& model) const override {
    return {{.name = "image_loss", .normalizer = Normalizer::kTarget, .weight = 0},
            {.name = "text_loss",
             .normalizer = Normalizer::kLabel,
             .weight = 1 - get_target_weight(model)}};
  }

  double count_logits(const models::Model& model,
                      const data::PackedSequence& sequence) const override {
    const double code_count = options_.image.token_count;
    return code_count * options_.image.vocab_size +
           (sequence.inputs.size() - code_count) * model.dimensions().vocabulary;
  }
};

class ReconstructionObjective final : public Objective {
 public:
  using Objective::Objective;

  std::string format_segment(const SegmentFormatter& /*formatter*/,
                             const Segment& /*segment*/) const override {
    return "⟦image⟧";
  }

  BatchLoss compute_loss(const models::Model& model, const models::Batch& batch,
                         const models::Context& /*context*/,
                         const LossScales& scales) const override {
    const auto [errors, codebook_loss] =
        dynamic_cast<const models::ImageAutoencoder&>(model).reconstruct(batch);
    return make_batch_loss(
        {.per_target = errors.detach(),
         .scaled_loss = errors.sum().add(codebook_loss).mul(scales[Normalizer::kTarget])},
        {codebook_loss.detach()});
  }

  std::vector<LossTerm> get_loss_terms(const models::Model& /*model*/) const override {
    return {{.name = "codebook_loss", .normalizer = Normalizer::kTarget, .weight = 1}};
  }

  int64_t get_tokens_per_text_token() const override { return 32; }
};

}  // namespace

std::unique_ptr<const Objective> make_captioned_image_objective(const data::DataOptions& options) {
  return std::make_unique<CaptionedImageObjective>(options);
}

std::unique_ptr<const Objective> make_reconstruction_objective(const data::DataOptions& options) {
  return std::make_unique<ReconstructionObjective>(options);
}

}  // namespace tandem::objectives
