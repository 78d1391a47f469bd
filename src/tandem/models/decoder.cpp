#include "tandem/models/decoder.h"

namespace tandem::models {
namespace {

class DecoderBlock {
 public:
  DecoderBlock(const ParameterScope& scope, const DecoderConfig& config,
               const AttentionShape& shape)
      : attention_norm_(scope / (config.has_parallel_blocks ? "norm" : "attention_norm"),
                        config.norm),
        attention_(scope / "attention", config.attention_sublayer, shape, config.attention_options),
        mlp_norm_(config.has_parallel_blocks
                      ? std::nullopt
                      : std::optional(Norm(scope / "mlp_norm", config.norm))),
        mlp_(scope / "mlp", config.mlp_sublayer, config.mlp) {}

  void operator()(Residual& x, const Context& context) const {
    const Tensor normalized = attention_norm_(x, context);
    const SublayerOutput attended = attention_(normalized, context);
    x += mlp_norm_ ? attended : add_parallel_branches(attended, mlp_(normalized, context), context);
    if (context.output_token_indices.defined()) x.select_tokens(context.output_token_indices);
    if (mlp_norm_) x += mlp_((*mlp_norm_)(x, context), context);
  }

 private:
  Norm attention_norm_;
  Attention attention_;
  std::optional<Norm> mlp_norm_;
  Mlp mlp_;
};

// The order in which parameters are declared is the order in which gradient norms are summed.
class Decoder final : public Model {
 public:
  Decoder(const Config& config, DecoderConfig decoder_config)
      : Model(config), settings_(std::move(decoder_config)) {
    if (const auto& bias = settings_.relative_bias) {
      relative_bias_.emplace(root_, bias->bucket_count, settings_.attention.heads, bias->init,
                             bias->max_distance, /*causal=*/true);
    }
    for (int64_t layer = 0; layer < settings_.layer_count; ++layer) {
      AttentionShape shape = settings_.attention;
      if (settings_.adjust_attention) settings_.adjust_attention(layer, shape);
      blocks_.emplace_back(root_ / "blocks" / std::to_string(layer), settings_, shape);
    }
  }

  Tensor forward(const Batch& batch, Context context) const override {
    if (settings_.make_rope) context.rope = settings_.make_rope(batch.rows);
    if (relative_bias_) context.bias = (*relative_bias_)(batch.rows);
    Residual x(embed_tokens(batch, context));
    x.pass_through_all(blocks_, context);
    return final_norm_(x, context);
  }

  ops::Head head() const override { return {head_, head_bias_, settings_.z_loss}; }
  bool supports_output_token_indices() const override { return true; }
  bool supports_cuda_graphs() const override { return true; }
  bool reports_last_target_loss() const override { return settings_.reports_last_target_loss; }

  Dimensions dimensions() const override {
    return {.vocabulary = settings_.vocab_size,
            .context = settings_.max_sequence_length,
            .usual_context = settings_.max_sequence_length,
            .width = settings_.hidden_size,
            .head_width = settings_.hidden_size,
            .stack = {.layers = settings_.layer_count,
                      .attention = settings_.attention,
                      .mlp = settings_.mlp,
                      .relative_bias = relative_bias_.has_value()}};
  }

 private:
  Tensor embed_tokens(const Batch& batch, const Context& context) const {
    const auto embed = [&](const ops::Dropout& dropout) {
      return ops::embed(batch.ids, *token_embedding_, position_embedding_, dropout, batch.rows);
    };
    return embedding_bias_ == nullptr && !settings_.has_unfused_embedding_dropout
               ? embed(dropout_)
               : apply_bias_dropout({embed({}), embedding_bias_, dropout_}, context);
  }

  DecoderConfig settings_;
  ParameterScope root_{parameters()};
  Parameter* token_embedding_ = declare_table(root_, "tokens", settings_.vocab_size,
                                              settings_.hidden_size, settings_.embedding_init);
  Parameter* embedding_bias_ =
      settings_.has_embedding_bias
          ? root_.declare("embedding_bias", {.shape = {settings_.hidden_size}})
          : nullptr;
  Parameter* position_embedding_ =
      settings_.position_embedding_init
          ? declare_table(root_, "positions", settings_.max_sequence_length, settings_.hidden_size,
                          *settings_.position_embedding_init, TableRows::kOther)
          : nullptr;
  ops::Dropout dropout_{settings_.embedding_dropout, "embedding"};
  Norm final_norm_{root_ / "final_norm", settings_.norm};
  Parameter* head_ = settings_.head_init
                         ? declare_table(root_, "head", settings_.vocab_size, settings_.hidden_size,
                                         *settings_.head_init)
                         : token_embedding_;
  Parameter* head_bias_ = settings_.has_head_bias
                              ? declare_head_bias(root_, "head_bias", settings_.vocab_size)
                              : nullptr;
  std::optional<RelativePositionBias> relative_bias_;
  std::vector<DecoderBlock> blocks_;
};

}  // namespace

std::unique_ptr<Model> make_decoder(const Config& config, DecoderConfig decoder_config) {
  return std::make_unique<Decoder>(config, std::move(decoder_config));
}

std::vector<data::Objective> get_decoder_objectives() {
  using enum data::Objective;
  return {kCausal, kCompletion, kChat, kStory};
}

}  // namespace tandem::models
