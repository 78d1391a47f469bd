#pragma once

#include <memory>
#include <string>
#include <vector>

#include "tandem/models/batch.h"
#include "tandem/models/layers.h"

namespace tandem::models {

// A model's sizes, for code that is independent of its family.
struct Dimensions {
  // A sequence of layers, each with self-attention and an MLP.
  struct Stack {
    int64_t layers = 0;
    AttentionShape attention{};
    MlpConfig mlp{};
    bool relative_bias = false;
    bool reversible = false;  // recomputation keeps no layer's input
  };

  int64_t vocabulary;
  int64_t context;        // the maximum number of tokens in a segment
  int64_t usual_context;  // the pretraining sequence length, if that is smaller
  int64_t width, head_width;
  Stack stack;
  Stack encoder;  // if it has layers, `stack` is a decoder that also attends to its output

  // Per sequence, for the layers that are in no Stack: the number of saved activations and of
  // multiply-accumulates.
  double other_activation_count = 0, other_mac_count = 0;
};

// The logits of some tokens, left unevaluated so that the loss never stores all of them.
struct HeadInput {
  Tensor hidden_states;
  ops::Head head;
};

// What a model predicts for a batch: for its targets, and for its labels if it has any.
struct Predictions {
  HeadInput targets;
  std::optional<HeadInput> labels;
};

// The constructor only declares the parameters; `parameters().allocate` allocates them.
class Model {
 public:
  explicit Model(Config config) : config_(std::move(config)) {}
  virtual ~Model() = default;

  // Returns the last hidden states, [tokens, width]. `context.layout` is `batch.rows`.
  // NOLINTNEXTLINE(performance-unnecessary-value-param): a model adds to its copy
  virtual Tensor forward(const Batch& /*batch*/, Context /*context*/) const { return {}; }
  // Returns the last hidden states at `token_indices`, with no dropout.
  Tensor compute_hidden_states_at(const Tensor& token_indices, const Batch& batch,
                                  Context context) const;
  virtual ops::Head head() const { return {}; }
  virtual Dimensions dimensions() const = 0;
  // The first input token of an encoder-decoder's decoder.
  virtual int32_t get_decoder_start_token_id() const { return 0; }

  // Whether `predict` reads a batch only through its tensors, and never through the segments on the
  // host, so that one CUDA graph serves other batches of the same shape.
  virtual bool supports_cuda_graphs() const { return false; }

  // Whether the model runs with only the compute copy of its weights, as LoRA needs.
  virtual bool supports_frozen_weights() const { return true; }
  // Whether training also logs the loss of each sequence's last target.
  virtual bool reports_last_target_loss() const { return false; }
  // For a model that cannot generate text, what it is instead, such as "a masked language model".
  virtual std::optional<std::string> get_non_generative_kind() const;

  // By default, `forward` and `head` at the targets. The batch must have at least one target.
  virtual Predictions predict(const Batch& batch, const Context& context) const;

  const Config& config() const { return config_; }
  ops::Parameters& parameters() { return parameters_; }
  const ops::Parameters& parameters() const { return parameters_; }
  c10::Device device() const { return parameters_.master().device(); }

  // Its generation_config.json, or null.
  nlohmann::json generation_config;
  // The dtype in which the initial weights were stored.
  c10::ScalarType source_dtype = c10::kFloat;

 protected:
  // Whether `forward` implements Context::output_token_indices.
  virtual bool supports_output_token_indices() const { return false; }
  // The rows of `hidden_states` that have a target.
  static Tensor select_target_states(const Tensor& hidden_states, const Batch& batch);

 private:
  Config config_;
  ops::Parameters parameters_;
};

}  // namespace tandem::models
