// GPT-J's state-dict keys in Hugging Face files. Those of the variants follow the same pattern.
#include "tandem/models/gptj/gptj.h"

namespace tandem::models::gptj {

std::vector<WeightMapping> get_weight_mappings(Model& model) {
  const bool gated = model.dimensions().stack.mlp.gated;
  const bool tied = model.head().weight->name() == "tokens";
  return map_weight_names(model,
                          {{"^head$", "lm_head.weight"},
                           {"^head_bias", "lm_head.bias"},
                           {"^tokens", "transformer.wte.weight"},
                           {"^embedding_bias", "transformer.wte.bias"},
                           {"^positions", "transformer.wpe.weight"},
                           {"^distances", "transformer.relative_attention_bias.weight"},
                           {"^final_norm", "transformer.ln_f"},
                           {"^blocks", "transformer.h"},
                           {"\\.norm", ".ln_1"},
                           {"attention\\.qkv", "attn.{q,k,v}_proj"},
                           {"attention\\.out", "attn.out_proj"},
                           {"mlp.in", gated ? "mlp.fc_{gate,in}" : "mlp.fc_in"},
                           {"mlp.out", "mlp.fc_out"}},
                          {{"tokens", tied ? Strings{"lm_head.weight"} : Strings()}});
}

}  // namespace tandem::models::gptj
