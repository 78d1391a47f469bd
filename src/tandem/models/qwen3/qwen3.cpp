// Qwen3: Llama with an RMSNorm on each head of the queries and keys.
#include "tandem/models/qwen3/qwen3.h"

#include "tandem/models/llama_style.h"

namespace tandem::models::qwen3 {
namespace {

std::unique_ptr<Model> create_qwen3(const Config& config) {
  DecoderConfig decoder = read_llama_style_config(config, {.vocab_size = 151936,
                                                           .max_sequence_length = 32768,
                                                           .intermediate_size = 22016,
                                                           .head_size = 128});
  read_attention_bias(config, decoder);
  decoder.attention_options.head_norm = decoder.norm;
  decoder.attention_options.head_norm->size = decoder.attention.head_size;
  return make_decoder(config, std::move(decoder));
}

}  // namespace

Family make_family() { return make_llama_style_family("qwen3", "Qwen3ForCausalLM", create_qwen3); }

}  // namespace tandem::models::qwen3
