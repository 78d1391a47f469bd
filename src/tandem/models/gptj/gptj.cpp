// GPT-J as implemented in transformers, and the variants of mesh-transformer-jax.
#include <cmath>
#include <format>

#include "tandem/models/gptj/gptj.h"

#include "tandem/models/decoder.h"

namespace tandem::models::gptj {
namespace {

enum class PositionEmbeddingType { kRotary, kFixed, kT5 };

NormConfig read_norm(const Config& c, int64_t hidden_size) {
  const double eps = c.get_positive_double("layer_norm_epsilon", 1e-5);
  const auto make_l2_norm = [&](int64_t weight_count, bool bias) {
    return NormConfig{.size = weight_count,
                      .eps = eps,
                      .bias = bias,
                      .subtract_mean = false,
                      .use_l2_norm = true,
                      .init_weight = std::sqrt(hidden_size)};
  };
  // Upstream's `desync` keeps a separate copy per shard, which would make the result depend on the
  // sharding.
  return c.get_choice<NormConfig>(
      "norm", "layernorm",
      {{"layernorm", {hidden_size, eps}},
       {"layernorm-desync", {hidden_size, eps}},
       {"layernorm-nobias", {.size = hidden_size, .eps = eps, .bias = false}},
       {"rmsnorm", make_l2_norm(hidden_size, false)},
       {"rmsnorm-bias", make_l2_norm(hidden_size, true)},
       {"scalenorm", make_l2_norm(1, false)},
       {"scalenorm-bias", make_l2_norm(1, true)}});
}

// transformers' GPTJConfig, with its defaults and its aliases for the sizes, plus Tandem's keys.
struct Settings {
  explicit Settings(const Config& c)
      : vocab_size(c.size("vocab_size", 50400)),
        max_sequence_length(c.size("max_position_embeddings", c.size("n_positions", 2048))),
        hidden_size(c.size("hidden_size", c.size("n_embd", 4096))),
        layer_count(c.get_layer_count("num_hidden_layers", c.get_layer_count("n_layer", 28))),
        head_count(c.size("num_attention_heads", c.size("n_head", 16))),
        head_size(c.has("head_dim") ? c.size("head_dim", 0)
                                    : c.get_head_size("n_head", head_count, hidden_size)),
        rotary_dim(c.get_string("position_embedding", "rotary") == "rotary"
                       ? c.size("rotary_dim", 64)
                       : 0),
        position_type(
            c.get_choice<PositionEmbeddingType>("position_embedding", "rotary",
                                                {{"rotary", PositionEmbeddingType::kRotary},
                                                 {"fixed", PositionEmbeddingType::kFixed},
                                                 {"t5", PositionEmbeddingType::kT5}})),
        norm(read_norm(c, hidden_size)),
        mlp{c.size("n_inner", 4 * hidden_size),
            read_activation(c, "activation_function", "gelu_new"),
            c.get_choice<bool>("block", "parallel", {{"parallel", false}, {"gated", true}})},
        init_std(c.get_positive_double("initializer_range", 0.02)),
        embedding_dropout(c.get_probability("embd_pdrop", 0)),
        attention_dropout(c.get_probability("attn_pdrop", 0)),
        residual_dropout(c.get_probability("resid_pdrop", 0)),
        z_loss(c.get_probability("z_loss", 0)),
        mesh_init(c.get_choice<bool>("init", "normal", {{"normal", false}, {"mesh", true}})),
        embedding_bias(c.get_bool("embedding_bias", false)),
        tie_embeddings(c.get_bool("tie_word_embeddings", false)) {
    if (position_type == PositionEmbeddingType::kRotary &&
        (rotary_dim % 2 != 0 || rotary_dim > head_size)) {
      c.throw_config_error("rotary_dim",
                           std::format("it must be even and at most the head size, {}", head_size));
    }
  }

  bool is_standard_gptj() const {
    return position_type == PositionEmbeddingType::kRotary && norm.subtract_mean && norm.bias &&
           !mlp.gated && !embedding_bias && head_count * head_size == hidden_size;
  }

  InitConfig make_init_config(double mesh_init_std, bool bias = false) const {
    return {mesh_init ? mesh_init_std : init_std, bias, mesh_init};
  }
  SublayerConfig make_sublayer_config(bool input_bias, bool output_bias) const {
    return {hidden_size, make_init_config(1 / std::sqrt(hidden_size), input_bias),
            make_init_config(2.0 / layer_count / std::sqrt(hidden_size), output_bias),
            residual_dropout};
  }
  int64_t vocab_size, max_sequence_length, hidden_size, layer_count, head_count, head_size,
      rotary_dim;
  PositionEmbeddingType position_type;
  NormConfig norm;
  MlpConfig mlp;
  double init_std, embedding_dropout, attention_dropout, residual_dropout, z_loss;
  bool mesh_init, embedding_bias, tie_embeddings;
};

// Sets `model_type` so that transformers does not load a variant as standard GPT-J.
Config resolve_model_type(Config config) {
  config.set("model_type", Settings(config).is_standard_gptj() ? "gptj" : "mesh_gptj");
  return config;
}

std::unique_ptr<Model> create_gptj(const Config& config) {
  const Settings s(config);
  DecoderConfig decoder{
      .vocab_size = s.vocab_size,
      .max_sequence_length = s.max_sequence_length,
      .hidden_size = s.hidden_size,
      .layer_count = s.layer_count,
      .embedding_init = s.make_init_config(1 / std::sqrt(s.vocab_size)),
      .has_embedding_bias = s.embedding_bias,
      .embedding_dropout = s.embedding_dropout,
      .has_unfused_embedding_dropout = true,
      .norm = s.norm,
      // The gated block has one input and one output matrix, each with a bias, so q, k and v have
      // biases too.
      .attention_sublayer =
          s.make_sublayer_config(/*input_bias=*/s.mlp.gated, /*output_bias=*/false),
      .attention = {.heads = s.head_count,
                    .head_size = s.head_size,
                    .scale = 1 / std::sqrt(s.head_size),
                    .dropout = s.attention_dropout},
      .mlp_sublayer = s.make_sublayer_config(/*input_bias=*/true, /*output_bias=*/true),
      .mlp = s.mlp,
      .has_parallel_blocks = true,
      .has_head_bias = true,
      .z_loss = {static_cast<float>(s.z_loss), /*backprop_through_max=*/s.mlp.gated},
      .reports_last_target_loss = true};
  if (!s.tie_embeddings) decoder.head_init = s.make_init_config(1 / std::sqrt(s.hidden_size));
  switch (s.position_type) {
    case PositionEmbeddingType::kRotary:
      decoder.make_rope = [rotary_dim = s.rotary_dim](const ops::VarlenLayout& layout) {
        return ops::Rope(layout, rotary_dim, /*is_neox_style=*/false, /*base=*/10000);
      };
      break;
    case PositionEmbeddingType::kFixed:
      decoder.position_embedding_init = s.make_init_config(0.02);
      break;
    case PositionEmbeddingType::kT5:
      decoder.relative_bias = {
          .bucket_count = 32, .max_distance = 128, .init = s.make_init_config(0.02)};
  }
  return make_decoder(resolve_model_type(config), std::move(decoder));
}

// Adding the embedding bias to each row of the embedding yields transformers' GPT-J.
void fold_embedding_bias(Config& config, NamedTensors& weights) {
  Config unbiased_config = config;
  unbiased_config.set("embedding_bias", false);
  if (const Settings s(unbiased_config); !s.is_standard_gptj() || s.tie_embeddings) return;
  const Tensor bias = weights.extract("transformer.wte.bias").mapped();
  if (const auto embedding = weights.find("transformer.wte.weight"); embedding != weights.end()) {
    embedding->second = embedding->second.add(bias);
  }
  config = resolve_model_type(unbiased_config);
}

}  // namespace

Family make_family() {
  return {.model_type = "gptj",
          .architecture = "GPTJForCausalLM",
          .objectives = get_decoder_objectives(),
          .dropout_keys = {"embd_pdrop", "attn_pdrop", "resid_pdrop"},
          .create = create_gptj,
          .stored_names = get_weight_mappings,
          .ignored_names = R"(.*\.attn\.(bias|masked_bias|embed_positions))",
          .config_aliases = {{"hidden_size", "n_embd"},
                             {"max_position_embeddings", "n_positions"},
                             {"num_attention_heads", "n_head"},
                             {"num_hidden_layers", "n_layer"}}};
}

Family make_mesh_family() {
  Family family = make_family();
  family.model_type = "mesh_gptj";
  family.architecture = "MeshGPTJForCausalLM";
  family.simplify_for_export = fold_embedding_bias;
  return family;
}

}  // namespace tandem::models::gptj
