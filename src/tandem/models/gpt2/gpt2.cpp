#include <cmath>

#include "tandem/models/gpt2/gpt2.h"

#include "tandem/models/decoder.h"

namespace tandem::models::gpt2 {
namespace {

// Reads transformers' GPT2Config, with its defaults and its aliases for the sizes.
std::unique_ptr<Model> create_gpt2(const Config& c) {
  const int64_t hidden_size = c.size("hidden_size", c.size("n_embd", 768)),
                layer_count =
                    c.get_layer_count("num_hidden_layers", c.get_layer_count("n_layer", 12)),
                head_count = c.size("num_attention_heads", c.size("n_head", 12)),
                head_size = c.get_head_size("n_head", head_count, hidden_size);
  const InitConfig init{c.get_positive_double("initializer_range", 0.02)};
  const SublayerConfig sublayer{.hidden_size = hidden_size,
                                .input_init = init,
                                .output_init = {init.init_std / std::sqrt(2 * layer_count)},
                                .output_dropout = c.get_probability("resid_pdrop", 0.1),
                                .is_stored_fused = true};
  DecoderConfig decoder{
      .vocab_size = c.size("vocab_size", 50257),
      .max_sequence_length = c.size("max_position_embeddings", c.size("n_positions", 1024)),
      .hidden_size = hidden_size,
      .layer_count = layer_count,
      .embedding_init = init,
      .embedding_dropout = c.get_probability("embd_pdrop", 0.1),
      .position_embedding_init = init,
      .norm = {.size = hidden_size, .eps = c.get_positive_double("layer_norm_epsilon", 1e-5)},
      .attention_sublayer = sublayer,
      .attention = {.heads = head_count,
                    .head_size = head_size,
                    .scale = c.get_bool("scale_attn_weights", true) ? 1 / std::sqrt(head_size) : 1,
                    .dropout = c.get_probability("attn_pdrop", 0.1)},
      .mlp_sublayer = sublayer,
      .mlp = {.intermediate_size = c.size("n_inner", 4 * hidden_size),
              .activation = read_activation(c, "activation_function", "gelu_new")}};
  if (c.get_bool("scale_attn_by_inverse_layer_idx", false)) {
    decoder.adjust_attention = [](int64_t layer, AttentionShape& shape) {
      shape.scale /= layer + 1;
    };
  }
  if (!c.get_bool("tie_word_embeddings", true)) decoder.head_init = init;
  return make_decoder(c, std::move(decoder));
}

}  // namespace

Family make_family() {
  return {.model_type = "gpt2",
          .architecture = "GPT2LMHeadModel",
          .objectives = get_decoder_objectives(),
          .dropout_keys = {"embd_pdrop", "attn_pdrop", "resid_pdrop"},
          .create = create_gpt2,
          .stored_names = get_weight_mappings,
          .ignored_names = R"(.*\.attn\.(masked_)?bias|(score|multiple_choice_head)\..*)",
          .config_aliases = {{"hidden_size", "n_embd"},
                             {"max_position_embeddings", "n_positions"},
                             {"num_attention_heads", "n_head"},
                             {"num_hidden_layers", "n_layer"}}};
}

}  // namespace tandem::models::gpt2
