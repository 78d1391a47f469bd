// ALBERT, and sahajBERT's LeanAlbert: pre-norm, with rotary positions and a gated MLP.
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>

#include <cmath>
#include <format>

#include "tandem/models/albert/albert.h"

namespace tandem::models::albert {
namespace {

// transformers' AlbertConfig, with its defaults.
struct Settings {
  explicit Settings(const Config& c)
      : lean(c.get_string("model_type", "") == "lean_albert"),
        vocab_size(c.size("vocab_size", 30000)),
        max_sequence_length(c.size("max_position_embeddings", 512)),
        type_vocab_size(c.size("type_vocab_size", 2)),
        embedding_size(c.size("embedding_size", 128)),
        hidden_size(c.size("hidden_size", 4096)),
        layer_count(c.get_layer_count("num_hidden_layers", 12)),
        group_count(c.get_layer_count("num_hidden_groups", 1)),
        group_size(c.get_layer_count("inner_group_num", 1)),
        head_count(c.size("num_attention_heads", 64)),
        head_size(c.get_head_size("num_attention_heads", head_count, hidden_size)),
        mlp{c.size("intermediate_size", 16384), read_activation(c, "hidden_act", "gelu_new"),
            c.get_bool("hidden_act_gated", lean)},
        init_config{c.get_positive_double("initializer_range", 0.02)},
        eps(c.get_positive_double("layer_norm_eps", 1e-12)),
        rotary_base(lean ? c.get_positive_double("rotary_embedding_base", 10000) : 0),
        dropout(c.get_probability("hidden_dropout_prob", 0)),
        attention_dropout(c.get_probability("attention_probs_dropout_prob", 0)),
        order_dropout(c.get_probability("classifier_dropout_prob", 0.1)),
        tie_embeddings(c.get_bool("tie_word_embeddings", true)) {
    constexpr auto kHint = "albert has absolute positions and no gate; lean_albert has rotary ones";
    const std::string positions = lean ? "rotary" : "absolute";
    if (c.get_string("position_embedding_type", positions) != positions) {
      c.throw_config_error("position_embedding_type", kHint);
    }
    if (mlp.gated && !lean) c.throw_config_error("hidden_act_gated", kHint);
    if (lean && head_size % 2 != 0)
      c.throw_config_error("num_attention_heads", "the head size must be even");
    if (type_vocab_size < 2) c.throw_config_error("type_vocab_size", "pairs of sentences need 2");
    if (group_count > layer_count)
      c.throw_config_error("num_hidden_groups", "it must not exceed num_hidden_layers");
    if (layer_count * group_size > Config::kMaxLayerCount) {
      c.throw_config_error("inner_group_num",
                           std::format("the limit is {} layers in total", Config::kMaxLayerCount));
    }
  }

  NormConfig make_norm_config() const {
    return {.size = hidden_size, .eps = eps, .is_post_norm = !lean};
  }
  SublayerConfig make_sublayer_config(double rate) const {
    return {.hidden_size = hidden_size,
            .input_init = init_config,
            .output_init = init_config,
            .output_dropout = rate,
            .is_stored_fused = lean};
  }
  AttentionShape make_attention_shape() const {
    return {.heads = head_count,
            .head_size = head_size,
            .scale = 1 / std::sqrt(head_size),
            .dropout = attention_dropout,
            .causal = false};
  }

  bool lean;
  int64_t vocab_size, max_sequence_length, type_vocab_size, embedding_size, hidden_size,
      layer_count, group_count, group_size, head_count, head_size;
  MlpConfig mlp;
  InitConfig init_config;
  double eps, rotary_base, dropout, attention_dropout, order_dropout;
  bool tie_embeddings;
};

class Block {
 public:
  Block(const Settings& s, const ParameterScope& scope)
      : lean_(s.lean),
        attention_norm_(scope / "attention_norm", s.make_norm_config()),
        attention_(scope / "attention", s.make_sublayer_config(s.dropout),
                   s.make_attention_shape()),
        mlp_norm_(scope / "mlp_norm", s.make_norm_config()),
        mlp_(scope / "mlp", s.make_sublayer_config(s.lean ? s.dropout : 0), s.mlp) {}

  void run_attention(Residual& x, const Context& context) const {
    x += attention_(lean_ ? attention_norm_(x, context) : x.auxiliary_input, context);
  }
  void run_mlp(Residual& x, const Context& context) const {
    x += mlp_((lean_ ? mlp_norm_ : attention_norm_)(x, context), context);
    if (!lean_) x.auxiliary_input = mlp_norm_(x, context);
  }
  void operator()(Residual& x, const Context& context) const {
    run_attention(x, context);
    run_mlp(x, context);
  }

 private:
  bool lean_;
  Norm attention_norm_;
  Attention attention_;
  Norm mlp_norm_;
  Mlp mlp_;
};

class Albert final : public Model {
 public:
  explicit Albert(const Config& config)
      : Model(config), settings_(config), groups_(settings_.group_count) {
    for (int64_t group = 0; group < settings_.group_count; ++group) {
      for (int64_t i = 0; i < settings_.group_size; ++i) {
        groups_[group].emplace_back(settings_,
                                    root_ / "groups" / std::to_string(group) / std::to_string(i));
      }
    }
    for (int64_t layer = 0; layer < settings_.layer_count; ++layer) {
      const auto group =
          static_cast<size_t>(layer / (1.0 * settings_.layer_count / settings_.group_count));
      for (const Block& block : groups_[group]) layer_order_.push_back(&block);
    }
    if (settings_.lean) final_norm_.emplace(root_ / "final_norm", settings_.make_norm_config());
  }

  Tensor forward(const Batch& batch, Context context) const override {
    return compute_hidden_states(get_all_token_indices(batch), batch, context);
  }

  ops::Head head() const override { return {head_, head_bias_}; }

  Predictions predict(const Batch& batch, const Context& context) const override {
    Tensor output_token_indices =
        batch.target_indices.defined() ? batch.target_indices : get_all_token_indices(batch);
    const int64_t target_count = output_token_indices.size(0);
    if (batch.labels)
      output_token_indices = at::cat({output_token_indices, batch.labels->token_indices});
    const Tensor hidden_states = compute_hidden_states(output_token_indices, batch, context);
    const Tensor projected = transform_.forward_with_activation(
        hidden_states.slice(0, 0, target_count), {settings_.mlp.activation}, batch.rows);
    Predictions predictions{{transform_norm_(projected, context), head()}};
    if (!batch.labels) return predictions;

    const Tensor pooled = pooler_.forward_with_activation(
        hidden_states.slice(0, target_count),
        {.kind = ops::ActivationKind::kTanh, .dropout = order_dropout_},
        batch.rows.select(batch.labels->token_indices));
    predictions.labels = {pooled, order_head_};
    return predictions;
  }

  bool supports_cuda_graphs() const override { return true; }

  Dimensions dimensions() const override {
    return {.vocabulary = settings_.vocab_size,
            .context = settings_.max_sequence_length,
            .usual_context = settings_.max_sequence_length,
            .width = settings_.hidden_size,
            .head_width = settings_.embedding_size,
            .stack = {settings_.layer_count * settings_.group_size,
                      settings_.make_attention_shape(), settings_.mlp}};
  }

 private:
  static Tensor get_all_token_indices(const Batch& batch) {
    return at::arange(batch.ids.size(0), batch.ids.options());
  }

  // Few tokens have targets, so after the last attention only `output_token_indices` are computed.
  Tensor compute_hidden_states(const Tensor& output_token_indices, const Batch& batch,
                               Context context) const {
    if (settings_.lean)
      context.rope = {batch.rows, settings_.head_size, /*is_neox_style=*/true,
                      settings_.rotary_base};
    const Tensor types =
        batch.type_ids.defined() ? batch.type_ids : batch.ids.new_zeros(batch.ids.sizes());
    const Tensor embedded =
        ops::embed(batch.ids, *token_embedding_, position_embedding_, {}, batch.rows)
            .add(ops::embed(types, *type_embedding_, nullptr, {}, batch.rows));
    const Tensor projected = embedding_projection_(
        apply_bias_dropout({embedding_norm_(embedded, context), nullptr, dropout_}, context));
    Residual x(projected.to(at::kFloat), settings_.lean ? Tensor() : projected);
    for (size_t i = 0; i + 1 < layer_order_.size(); ++i, ++context.reuse_index) {
      x.pass_through(std::cref(*layer_order_[i]), context);
    }
    layer_order_.back()->run_attention(x, context);
    x.select_tokens(output_token_indices);
    const ops::VarlenLayout selected_layout = batch.rows.select(output_token_indices);
    const Context last_context{.layout = selected_layout, .reuse_index = context.reuse_index};
    layer_order_.back()->run_mlp(x, last_context);
    return final_norm_ ? (*final_norm_)(x, last_context) : x.auxiliary_input;
  }

  Parameter* declare_embedding(const std::string& name, int64_t row_count,
                               TableRows rows = TableRows::kVocabulary) const {
    return declare_table(root_, name, row_count, settings_.embedding_size, settings_.init_config,
                         rows);
  }

  Settings settings_;
  ParameterScope root_{parameters()};
  Parameter* token_embedding_ = declare_embedding("tokens", settings_.vocab_size);
  Parameter* position_embedding_ =
      settings_.lean
          ? nullptr
          : declare_embedding("positions", settings_.max_sequence_length, TableRows::kOther);
  Parameter* type_embedding_ =
      declare_embedding("types", settings_.type_vocab_size, TableRows::kOther);
  Norm embedding_norm_{root_ / "embedding_norm", {settings_.embedding_size, settings_.eps}};
  ops::Dropout dropout_{settings_.dropout, "embedding"};
  Linear embedding_projection_{root_ / "widen", settings_.embedding_size, settings_.hidden_size,
                               settings_.init_config};
  std::vector<std::vector<Block>> groups_;
  std::vector<const Block*> layer_order_;  // in execution order
  std::optional<Norm> final_norm_;

  Linear transform_{root_ / "transform", settings_.hidden_size, settings_.embedding_size,
                    settings_.init_config};
  Norm transform_norm_{root_ / "transform_norm", {settings_.embedding_size, settings_.eps}};
  Parameter* head_ =
      settings_.tie_embeddings ? token_embedding_ : declare_embedding("head", settings_.vocab_size);
  Parameter* head_bias_ = declare_head_bias(root_, "head_bias", settings_.vocab_size);

  Linear pooler_{root_ / "pooler", settings_.hidden_size, settings_.hidden_size,
                 settings_.init_config};
  ops::Dropout order_dropout_{settings_.order_dropout, "order"};
  ops::Head order_head_{declare_table(root_, "order_head", 2, settings_.hidden_size,
                                      settings_.init_config, TableRows::kOther),
                        declare_head_bias(root_, "order_bias", 2, TableRows::kOther)};
};

}  // namespace

Family make_family() {
  return {.model_type = "albert",
          .architecture = "AlbertForPreTraining",
          .objectives = {data::Objective::kMasked},
          .dropout_keys = {"hidden_dropout_prob", "attention_probs_dropout_prob",
                           "classifier_dropout_prob"},
          .create = make<Albert>,
          .stored_names = get_weight_mappings,
          // With an untied head, transformers stores predictions.bias but does not use it.
          .ignored_names = R"(.*embeddings\.(position|token_type)_ids|predictions\.bias)"};
}

Family make_lean_family() {
  Family family = make_family();
  family.model_type = "lean_albert";
  family.architecture = "LeanAlbertForPreTraining";
  // sahajBERT's files contain a norm that it never applies, and its RoPE tables.
  family.ignored_names += R"(|.*full_layer_layer_norm\..*|.*rotary_emb\.(cos|sin))";
  return family;
}

}  // namespace tandem::models::albert
