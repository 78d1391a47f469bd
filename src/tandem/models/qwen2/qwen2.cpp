// Qwen2 and Qwen2.5: Llama with biases on q, k and v.
#include "tandem/models/qwen2/qwen2.h"

#include "tandem/models/llama_style.h"

namespace tandem::models::qwen2 {
namespace {

std::unique_ptr<Model> create_qwen2(const Config& config) {
  DecoderConfig decoder = read_llama_style_config(
      config, {.vocab_size = 151936, .max_sequence_length = 32768, .intermediate_size = 22016});
  decoder.attention_sublayer.input_init.bias = true;
  return make_decoder(config, std::move(decoder));
}

}  // namespace

Family make_family() { return make_llama_style_family("qwen2", "Qwen2ForCausalLM", create_qwen2); }

}  // namespace tandem::models::qwen2
