// T5 1.0 and 1.1.
#include <ATen/ops/equal.h>

#include <cmath>

#include "tandem/models/t5/t5.h"

namespace tandem::models::t5 {
namespace {

MlpConfig read_mlp(Config c, double dropout) {
  constexpr std::string_view kGated = "gated-";
  std::string name = c.get_string("feed_forward_proj", "relu");
  const bool gated = name.starts_with(kGated);
  if (gated) name = name == "gated-gelu" ? "gelu_new" : name.substr(kGated.size());
  c.set("feed_forward_proj", name);
  read_activation(c, "feed_forward_proj", name);  // reports an unknown name under this key
  return {c.size("d_ff", 2048), read_activation(c, "dense_act_fn", name),
          c.get_bool("is_gated_act", gated), dropout};
}

// transformers' T5Config, with its defaults and its aliases for the sizes.
struct Settings {
  explicit Settings(const Config& c)
      : vocab_size(c.size("vocab_size", 32128)),
        default_sequence_length(c.size("n_positions", 512)),
        hidden_size(c.size("hidden_size", c.size("d_model", 512))),
        encoder_layer_count(
            c.get_layer_count("num_hidden_layers", c.get_layer_count("num_layers", 6))),
        decoder_layer_count(c.get_layer_count("num_decoder_layers", encoder_layer_count)),
        head_count(c.size("num_attention_heads", c.size("num_heads", 8))),
        head_size(c.size("head_dim", c.size("d_kv", 64))),
        bucket_count(c.size("relative_attention_num_buckets", 32)),
        max_distance(c.size("relative_attention_max_distance", 128)),
        decoder_start_token_id(c.get_token_id(
            "decoder_start_token_id", c.get_token_id("pad_token_id", 0, vocab_size), vocab_size)),
        init_factor(c.get_positive_double("initializer_factor", 1)),
        dropout(c.get_probability("dropout_rate", 0.1)),
        mlp(read_mlp(c, dropout)),
        norm{.size = hidden_size,
             .eps = c.get_positive_double("layer_norm_epsilon", 1e-6),
             .bias = false,
             .subtract_mean = false,
             .init_weight = init_factor},
        tie_embeddings(c.get_bool("tie_word_embeddings", true)),
        scales_output(c.get_bool("scale_decoder_outputs", tie_embeddings)) {
    if (bucket_count < 4)
      c.throw_config_error("relative_attention_num_buckets", "it must be 4 or more");
    if (max_distance <= bucket_count / 2) {
      c.throw_config_error("relative_attention_max_distance",
                           "it must exceed half the number of buckets");
    }
    if (!c.get_bool("is_encoder_decoder", true)) {
      c.throw_config_error("is_encoder_decoder", "Tandem's T5 has both an encoder and a decoder");
    }
  }

  InitConfig make_init_config(int64_t fan_in) const {
    return {init_factor / std::sqrt(fan_in), /*bias=*/false};
  }
  SublayerConfig make_sublayer_config(int64_t output_fan_in) const {
    return {hidden_size, make_init_config(hidden_size), make_init_config(output_fan_in), dropout};
  }
  // Scores are not scaled; the query weights are initialized smaller instead.
  AttentionShape make_attention_shape(bool causal) const {
    return {.heads = head_count,
            .head_size = head_size,
            .scale = 1,
            .dropout = dropout,
            .causal = causal,
            .query_gain = 1 / std::sqrt(head_size)};
  }

  int64_t vocab_size, default_sequence_length, hidden_size, encoder_layer_count,
      decoder_layer_count, head_count, head_size;
  int64_t bucket_count, max_distance;
  int32_t decoder_start_token_id;
  double init_factor, dropout;
  MlpConfig mlp;
  NormConfig norm;
  bool tie_embeddings, scales_output;
};

class Block {
 public:
  Block(const Settings& s, bool is_decoder, const ParameterScope& scope)
      : attention_norm_(scope / "attention_norm", s.norm),
        attention_(scope / "attention", s.make_sublayer_config(s.head_count * s.head_size),
                   s.make_attention_shape(is_decoder)),
        mlp_norm_(scope / "mlp_norm", s.norm),
        mlp_(scope / "mlp", s.make_sublayer_config(s.mlp.intermediate_size), s.mlp) {
    if (!is_decoder) return;
    cross_norm_.emplace(scope / "cross_norm", s.norm);
    cross_attention_.emplace(scope / "cross", s.make_sublayer_config(s.head_count * s.head_size),
                             s.make_attention_shape(false),
                             AttentionOptions{.has_separate_query = true});
  }

  void operator()(Residual& x, const Context& context) const {
    x += attention_(attention_norm_(x, context), context);
    if (cross_attention_)
      x += (*cross_attention_)((*cross_norm_)(x, context), x.auxiliary_input, context);
    x += mlp_(mlp_norm_(x, context), context);
  }

 private:
  Norm attention_norm_;
  Attention attention_;
  std::optional<Norm> cross_norm_;
  std::optional<Attention> cross_attention_;
  Norm mlp_norm_;
  Mlp mlp_;
};

class Stack {
 public:
  Stack(const Settings& s, bool is_decoder, const ParameterScope& scope)
      : relative_bias_{scope,          s.bucket_count,
                       s.head_count,   s.make_init_config(s.hidden_size),
                       s.max_distance, is_decoder},
        input_dropout_(s.dropout, scope.prefix() + "input"),
        output_dropout_(s.dropout, scope.prefix() + "output"),
        final_norm_(scope / "final_norm", s.norm) {
    for (int64_t layer = 0; layer < (is_decoder ? s.decoder_layer_count : s.encoder_layer_count);
         ++layer) {
      blocks_.emplace_back(s, is_decoder, scope / "blocks" / std::to_string(layer));
    }
  }

  Tensor operator()(const Tensor& ids, Parameter& token_embedding, const Tensor& source,
                    Context context) const {
    context.bias = relative_bias_(context.layout);
    Residual x(ops::embed(ids, token_embedding, nullptr, input_dropout_, context.layout), source);
    for (const Block& block : blocks_) x.pass_through(std::cref(block), context);
    return apply_bias_dropout({final_norm_(x, context), nullptr, output_dropout_}, context);
  }

 private:
  RelativePositionBias relative_bias_;
  ops::Dropout input_dropout_, output_dropout_;
  std::vector<Block> blocks_;
  Norm final_norm_;
};

class T5 final : public Model {
 public:
  explicit T5(const Config& config) : Model(config), settings_(config) {}

  // In generation only the first batch has a source; later ones read its keys and values from the
  // cache.
  Tensor forward(const Batch& batch, Context context) const override {
    Tensor source;
    if (batch.source) {
      source = encoder_(batch.source->ids, *token_embedding_, {},
                        {.layout = batch.source->layout, .recompute = context.recompute});
    }
    context.cross_attention_layout = &batch.cross_attention_layout.value();
    const Tensor hidden_states = decoder_(batch.ids, *token_embedding_, source, context);
    return settings_.scales_output ? hidden_states.div(std::sqrt(settings_.hidden_size))
                                   : hidden_states;
  }

  ops::Head head() const override { return {head_}; }
  int32_t get_decoder_start_token_id() const override { return settings_.decoder_start_token_id; }

  bool supports_cuda_graphs() const override { return true; }

  Dimensions dimensions() const override {
    constexpr int64_t kNoLimit = 1 << 24;
    return {.vocabulary = settings_.vocab_size,
            .context = kNoLimit,
            .usual_context = settings_.default_sequence_length,
            .width = settings_.hidden_size,
            .head_width = settings_.hidden_size,
            .stack = {settings_.decoder_layer_count, settings_.make_attention_shape(true),
                      settings_.mlp, /*relative_bias=*/true},
            .encoder = {settings_.encoder_layer_count, settings_.make_attention_shape(false),
                        settings_.mlp, /*relative_bias=*/true}};
  }

 private:
  Settings settings_;
  ParameterScope root_{parameters()};
  Parameter* token_embedding_ = declare_table(root_, "tokens", settings_.vocab_size,
                                              settings_.hidden_size, settings_.make_init_config(1));
  Stack encoder_{settings_, /*is_decoder=*/false, root_ / "encoder"};
  Stack decoder_{settings_, /*is_decoder=*/true, root_ / "decoder"};
  // transformers' standard deviation of 1 would make the initial loss several hundred.
  Parameter* head_ = settings_.tie_embeddings
                         ? token_embedding_
                         : declare_table(root_, "head", settings_.vocab_size, settings_.hidden_size,
                                         settings_.make_init_config(settings_.hidden_size));
};

// transformers 5 saves every T5 as tied, and stores the head of T5 1.1 separately if its values
// differ.
void untie_if_head_differs(Config& config, const std::function<NamedTensors()>& read_weights) {
  if (const Settings s(config); !s.tie_embeddings || s.scales_output) return;
  if (read_weights) {
    NamedTensors weights = read_weights();
    const Tensor head = weights["lm_head.weight"], shared = weights["shared.weight"];
    if (!head.defined() || !shared.defined() || at::equal(head, shared.to(head.scalar_type()))) {
      return;
    }
  }
  config.set("tie_word_embeddings", false);
}

// transformers derives these two from feed_forward_proj, and saves them too.
void prepare_t5_overrides(Config& config, const nlohmann::json& overrides) {
  if (!overrides.contains("feed_forward_proj")) return;
  config.erase("dense_act_fn");
  config.erase("is_gated_act");
}

void make_t5_defaults_explicit(Config& config) {
  const Settings s(config);
  config.set("num_decoder_layers", s.decoder_layer_count);
  config.set("decoder_start_token_id", s.decoder_start_token_id);
}

}  // namespace

Family make_family() {
  using enum data::Objective;
  return {.model_type = "t5",
          .architecture = "T5ForConditionalGeneration",
          .objectives = {kSpanCorruption, kPrefix, kPairs},
          .dropout_keys = {"dropout_rate"},
          .create = make<T5>,
          .stored_names = get_weight_mappings,
          .ignored_names = R"(.*EncDecAttention\.relative_attention_bias\.weight)",
          .overflows_fp16 = true,
          .resolve_config = untie_if_head_differs,
          .config_aliases = {{"hidden_size", "d_model"},
                             {"num_attention_heads", "num_heads"},
                             {"num_hidden_layers", "num_layers"},
                             {"head_dim", "d_kv"}},
          .prepare_overrides = prepare_t5_overrides,
          .make_defaults_explicit = make_t5_defaults_explicit};
}

}  // namespace tandem::models::t5
