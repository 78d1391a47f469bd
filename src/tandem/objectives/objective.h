// Everything that differs between training objectives, above the data pipeline.
#pragma once

#include "tandem/data/cache/tokenizer_callbacks.h"
#include "tandem/data/options.h"
#include "tandem/generation/generate.h"
#include "tandem/models/model.h"
#include "tandem/objectives/normalizers.h"
#include "tandem/objectives/segment_formatter.h"

namespace tandem::objectives {

// An auxiliary loss or metric that is reported in addition to the loss of the targets.
struct LossTerm {
  std::string name;
  Normalizer normalizer;
  double weight;  // in the loss
};

// The loss of the targets, except that `scaled_loss` includes all trained terms, each times its
// scale.
struct BatchLoss : ops::Loss {
  // In float64: the sum of `per_target`, followed by the sum of each LossTerm.
  at::Tensor sums;
  std::optional<ops::Loss> labels;  // of the batch's labels, if their accuracy is reported
};

// The defaults are those of next-token prediction.
class Objective {
 public:
  explicit Objective(data::DataOptions options) : options_(std::move(options)) {}
  virtual ~Objective() = default;

  // How the data pipeline encodes text. `tokenizer` must outlive the result.
  data::TokenizerCallbacks make_tokenizer_callbacks(const tokenizer::Tokenizer& tokenizer) const;
  // Formats one segment of a sequence for `tandem prepare --show`.
  virtual std::string format_segment(const SegmentFormatter& formatter,
                                     const Segment& segment) const;

  // The batch must have at least one target.
  virtual BatchLoss compute_loss(const models::Model& model, const models::Batch& batch,
                                 const models::Context& context, const LossScales& scales) const;
  // The weight of the targets' mean loss in the loss.
  virtual double get_target_weight(const models::Model& /*model*/) const { return 1; }
  virtual std::vector<LossTerm> get_loss_terms(const models::Model& model) const;
  // The accuracies that validation reports: that of the targets, and then that of the labels.
  virtual Strings get_accuracy_names() const { return {}; }

  // The number of logits that `compute_loss` evaluates for `sequence`.
  virtual double count_logits(const models::Model& model,
                              const data::PackedSequence& sequence) const;
  // How many of the objective's tokens need as much compute as one token of text.
  virtual int64_t get_tokens_per_text_token() const { return 1; }

  // Sets the special token ids that transformers reads, and the entries that `generate` reads.
  virtual void update_config(models::Config& config, const tokenizer::Tokenizer& tokenizer) const;
  // A token besides EOS with which a trained model ends its output.
  virtual std::optional<int32_t> find_stop_token_id(
      const tokenizer::Tokenizer& /*tokenizer*/) const {
    return std::nullopt;
  }
  // Whether the model learns prompts without its tokenizer's chat template.
  virtual bool has_raw_prompts() const { return false; }
  // Encodes `sample.prompt` in the format of the training data.
  virtual generation::Prompt make_sample_prompt(const std::string& text, const models::Model& model,
                                                const tokenizer::Tokenizer& tokenizer) const;

 protected:
  // Adds what the objective needs to the callbacks that all objectives share.
  virtual void extend_tokenizer_callbacks(const tokenizer::Tokenizer& /*tokenizer*/,
                                          data::TokenizerCallbacks& /*callbacks*/) const {}
  // `term_values` contains the values to sum for each LossTerm.
  static BatchLoss make_batch_loss(const ops::Loss& loss,
                                   const std::vector<at::Tensor>& term_values);
  static ops::Loss compute_cross_entropy(const models::HeadInput& input,
                                         const ops::Targets& targets, double scale);

  data::DataOptions options_;
};

// Returns the implementation of `options.objective`.
std::unique_ptr<const Objective> make_objective(const data::DataOptions& options);

tokenizer::SpecialText get_special_text_mode(const data::DataOptions& options);

}  // namespace tandem::objectives
