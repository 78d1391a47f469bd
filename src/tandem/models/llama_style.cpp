#include "tandem/models/llama_style.h"

#include <cmath>

#include "tandem/models/rope.h"

namespace tandem::models {
namespace {

void validate_full_attention(const Config& c) {
  if (c.get_bool("use_sliding_window", false))
    c.throw_config_error("use_sliding_window", "Tandem does not implement that");
  for (const nlohmann::json& layer_type : c.values().value("layer_types", nlohmann::json())) {
    if (layer_type != "full_attention")
      c.throw_config_error("layer_types", "Tandem implements full_attention");
  }
}

AttentionShape read_attention_shape(const Config& c, int64_t hidden_size,
                                    std::optional<int64_t> default_head_size) {
  const int64_t head_count = c.size("num_attention_heads", 32),
                kv_head_count = c.size("num_key_value_heads", head_count);
  const int64_t head_size = c.has("head_dim") || default_head_size
                                ? c.size("head_dim", default_head_size.value_or(0))
                                : c.get_head_size("num_attention_heads", head_count, hidden_size);
  if (head_count % kv_head_count != 0)
    c.throw_config_error("num_key_value_heads", "it must divide num_attention_heads");
  if (head_size % 2 != 0) c.throw_config_error("head_dim", "the head size must be even");
  return {.heads = head_count,
          .head_size = head_size,
          .scale = 1 / std::sqrt(head_size),
          .dropout = c.get_probability("attention_dropout", 0),
          .group = head_count / kv_head_count};
}

std::vector<WeightMapping> get_llama_style_weight_mappings(Model& model) {
  const bool tied = model.head().weight->name() == "tokens";
  return map_weight_names(model,
                          {{"^head$", "lm_head.weight"},
                           {"^tokens", "model.embed_tokens.weight"},
                           {"^final_norm", "model.norm"},
                           {"^blocks", "model.layers"},
                           {"attention_norm", "input_layernorm"},
                           {"mlp_norm", "post_attention_layernorm"},
                           {R"(attention\.q\.)", "self_attn.q_proj."},
                           {R"(attention\.kv)", "self_attn.{k,v}_proj"},
                           {R"(attention\.out)", "self_attn.o_proj"},
                           {R"(attention\.)", "self_attn."},
                           {R"(mlp\.in)", "mlp.{gate,up}_proj"},
                           {R"(mlp\.out)", "mlp.down_proj"}},
                          {{"tokens", tied ? Strings{"lm_head.weight"} : Strings()}});
}

void make_llama_style_defaults_explicit(Config& config) {
  const Dimensions dimensions = create_model(config)->dimensions();
  const AttentionShape& attention = dimensions.stack.attention;
  config.set("num_key_value_heads", attention.heads / attention.group);
  if (config.values().contains("layer_types")) {
    config.set("layer_types", Strings(dimensions.stack.layers, "full_attention"));
  }
  make_rope_defaults_explicit(config, dimensions.context);
}

}  // namespace

DecoderConfig read_llama_style_config(const Config& c, const LlamaStyleDefaults& defaults) {
  const int64_t hidden_size = c.size("hidden_size", 4096);
  const InitConfig init{.init_std = c.get_positive_double("initializer_range", 0.02),
                        .bias = false};
  const bool has_zero_outputs =
      c.get_choice<bool>("init", "normal", {{"normal", false}, {"zero_outputs", true}});
  const SublayerConfig sublayer{
      .hidden_size = hidden_size,
      .input_init = init,
      .output_init = {.init_std = has_zero_outputs ? 0 : init.init_std, .bias = false},
      .output_dropout = 0};
  DecoderConfig decoder{
      .vocab_size = c.size("vocab_size", defaults.vocab_size),
      .max_sequence_length = c.size("max_position_embeddings", defaults.max_sequence_length),
      .hidden_size = hidden_size,
      .layer_count = c.get_layer_count("num_hidden_layers", 32),
      .embedding_init = init,
      .norm = {.size = hidden_size,
               .eps = c.get_positive_double("rms_norm_eps", 1e-6),
               .bias = false,
               .subtract_mean = false},
      .attention_sublayer = sublayer,
      .attention = read_attention_shape(c, hidden_size, defaults.head_size),
      .attention_options = {.has_separate_query = true},
      .mlp_sublayer = sublayer,
      .mlp = {.intermediate_size = c.size("intermediate_size", defaults.intermediate_size),
              .activation = read_activation(c, "hidden_act", "silu"),
              .gated = true}};
  validate_full_attention(c);
  decoder.make_rope = RotaryEmbedding(c, decoder.attention.head_size, decoder.max_sequence_length);
  if (!c.get_bool("tie_word_embeddings", false)) decoder.head_init = init;
  return decoder;
}

void read_attention_bias(const Config& config, DecoderConfig& decoder) {
  SublayerConfig& sublayer = decoder.attention_sublayer;
  sublayer.input_init.bias = sublayer.output_init.bias = config.get_bool("attention_bias", false);
}

Family make_llama_style_family(std::string model_type, std::string architecture,
                               std::unique_ptr<Model> (*create)(const Config& config)) {
  return {.model_type = std::move(model_type),
          .architecture = std::move(architecture),
          .objectives = get_decoder_objectives(),
          .dropout_keys = {"attention_dropout"},
          .create = create,
          .stored_names = get_llama_style_weight_mappings,
          .ignored_names = R"(.*rotary_emb\.inv_freq)",
          .prepare_overrides = prepare_rope_overrides,
          .make_defaults_explicit = make_llama_style_defaults_explicit};
}

}  // namespace tandem::models
