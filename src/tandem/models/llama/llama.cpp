// Llama, which is also SmolLM.
#include "tandem/models/llama/llama.h"

#include "tandem/models/llama_style.h"

namespace tandem::models::llama {
namespace {

std::unique_ptr<Model> create_llama(const Config& config) {
  DecoderConfig decoder = read_llama_style_config(
      config, {.vocab_size = 32000, .max_sequence_length = 2048, .intermediate_size = 11008});
  read_attention_bias(config, decoder);
  SublayerConfig& mlp = decoder.mlp_sublayer;
  mlp.input_init.bias = mlp.output_init.bias = config.get_bool("mlp_bias", false);
  return make_decoder(config, std::move(decoder));
}

void validate_head_count(const Config& config) {
  if (config.size("hidden_size", 4096) % config.size("num_attention_heads", 32) == 0) return;
  config.throw_config_error(
      "num_attention_heads",
      "transformers loads a llama only if it divides hidden_size, even with head_dim");
}

}  // namespace

Family make_family() {
  Family family = make_llama_style_family("llama", "LlamaForCausalLM", create_llama);
  family.validate_exportable = validate_head_count;
  return family;
}

}  // namespace tandem::models::llama
