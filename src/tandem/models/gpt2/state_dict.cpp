// GPT-2's state-dict keys in Hugging Face files.
#include "tandem/models/gpt2/gpt2.h"

namespace tandem::models::gpt2 {

std::vector<WeightMapping> get_weight_mappings(Model& model) {
  auto mappings = map_weight_names(model, {{"^tokens", "wte.weight"},
                                           {"^positions", "wpe.weight"},
                                           {"^final_norm", "ln_f"},
                                           {"^blocks", "h"},
                                           {"attention_norm", "ln_1"},
                                           {"attention.qkv", "attn.c_attn"},
                                           {"attention.out", "attn.c_proj"},
                                           {"mlp_norm", "ln_2"},
                                           {"mlp.in", "mlp.c_fc"},
                                           {"mlp.out", "mlp.c_proj"}});
  for (WeightMapping& mapping : mappings) {
    const std::string name = mapping.names[0];
    // Files saved from the bare GPT2Model, OpenAI's among them, have no prefix.
    mapping.names = name == "head" ? Strings() : Strings{"transformer." + name, name};
    if (mapping.parameter == model.head().weight) mapping.names.emplace_back("lm_head.weight");
    // transformers' Conv1D keeps its weight as [in, out].
    mapping.transposed = name.starts_with("h.") && mapping.parameter->spec().shape.size() == 2;
  }
  return mappings;
}

}  // namespace tandem::models::gpt2
