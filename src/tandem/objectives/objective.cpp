#include "tandem/objectives/objective.h"

#include <ATen/ops/stack.h>

#include "tandem/objectives/image_objectives.h"
#include "tandem/objectives/masked_lm.h"
#include "tandem/objectives/special_text.h"
#include "tandem/objectives/story.h"
#include "tandem/objectives/text_objectives.h"

namespace tandem::objectives {

data::TokenizerCallbacks Objective::make_tokenizer_callbacks(
    const tokenizer::Tokenizer& tokenizer) const {
  data::TokenizerCallbacks callbacks{
      .encode = [&tokenizer, special_text_mode = get_special_text_mode(options_)](
                    std::string_view text,
                    std::vector<int32_t>& ids) { tokenizer.encode(text, special_text_mode, ids); },
      .find_last_boundary =
          [&tokenizer](std::string_view text) { return tokenizer.find_last_boundary(text); },
      .token_to_id =
          [&tokenizer](std::string_view token) { return tokenizer.find_token_id(token); },
      .id_to_bytes = [&tokenizer](int32_t id) { return tokenizer.decode({&id, 1}); },
      .is_special = [&tokenizer](int32_t id) { return tokenizer.is_special(id); },
      .eos_token_id = tokenizer.eos_token_id(),
      .vocab_size = tokenizer.size(),
      .fingerprint = tokenizer.compute_fingerprint(),
      .deduplicate_delimiters = options_.parse_special_tokens == true && !options_.is_legacy()};
  extend_tokenizer_callbacks(tokenizer, callbacks);
  if (!options_.parse_special_tokens && !options_.is_legacy())
    reject_special_text(tokenizer, callbacks);
  return callbacks;
}

std::string Objective::format_segment(const SegmentFormatter& formatter,
                                      const Segment& segment) const {
  return formatter.format_causal(segment);
}

BatchLoss Objective::compute_loss(const models::Model& model, const models::Batch& batch,
                                  const models::Context& context, const LossScales& scales) const {
  const ops::Loss loss = compute_cross_entropy(model.predict(batch, context).targets, batch.targets,
                                               scales[Normalizer::kTarget]);
  std::vector<at::Tensor> term_values;
  if (model.reports_last_target_loss())
    term_values.push_back(loss.per_target.index_select(0, batch.last_target_indices));
  if (const float weight = model.head().z_loss.weight; weight > 0)
    term_values.push_back(loss.z.square().mul(weight));
  return make_batch_loss(loss, term_values);
}

std::vector<LossTerm> Objective::get_loss_terms(const models::Model& model) const {
  std::vector<LossTerm> terms;
  if (model.reports_last_target_loss())
    terms.push_back(
        {.name = "last_loss", .normalizer = Normalizer::kSequenceWithTargets, .weight = 0});
  if (model.head().z_loss.weight > 0)
    terms.push_back({.name = "z_loss", .normalizer = Normalizer::kTarget, .weight = 1});
  return terms;
}

double Objective::count_logits(const models::Model& model,
                               const data::PackedSequence& sequence) const {
  return 1.0 * BatchCounts::from_sequences({&sequence, 1}).item_counts[Normalizer::kTarget] *
         model.dimensions().vocabulary;
}

void Objective::update_config(models::Config& config, const tokenizer::Tokenizer& tokenizer) const {
  const nlohmann::json id = config.values().value("bos_token_id", nlohmann::json());
  if (id.is_number_integer() && id < tokenizer.size()) return;
  config.set("bos_token_id", tokenizer.bos_token_id().value_or(tokenizer.eos_token_id()));
}

generation::Prompt Objective::make_sample_prompt(const std::string& text,
                                                 const models::Model& model,
                                                 const tokenizer::Tokenizer& tokenizer) const {
  return generation::encode_prompt(text, model, tokenizer, get_special_text_mode(options_));
}

BatchLoss Objective::make_batch_loss(const ops::Loss& loss,
                                     const std::vector<at::Tensor>& term_values) {
  std::vector<at::Tensor> sums{loss.per_target.sum(at::kDouble)};
  for (const at::Tensor& values : term_values) sums.push_back(values.sum(at::kDouble));
  return {loss, at::stack(sums)};
}

ops::Loss Objective::compute_cross_entropy(const models::HeadInput& input,
                                           const ops::Targets& targets, double scale) {
  return ops::linear_cross_entropy(input.hidden_states, input.head, targets, scale);
}

std::unique_ptr<const Objective> make_objective(const data::DataOptions& options) {
  using enum data::Objective;
  switch (options.objective) {
    case kAuto:
    case kCausal:
    case kCompletion:
      return make_causal_objective(options);
    case kChat:
      return make_chat_objective(options);
    case kStory:
      return make_story_objective(options);
    case kSpanCorruption:
    case kPrefix:
    case kPairs:
      return make_seq2seq_objective(options);
    case kMasked:
      return make_masked_lm_objective(options);
    case kCaptioned:
      return make_captioned_image_objective(options);
    case kPixels:
      return make_reconstruction_objective(options);
  }
  std::unreachable();
}

tokenizer::SpecialText get_special_text_mode(const data::DataOptions& options) {
  return options.parse_special_tokens == true ? tokenizer::SpecialText::kToken
                                              : tokenizer::SpecialText::kPlain;
}

}  // namespace tandem::objectives
