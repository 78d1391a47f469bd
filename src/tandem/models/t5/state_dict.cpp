// T5's state-dict keys in Hugging Face files.
#include "tandem/models/t5/t5.h"

namespace tandem::models::t5 {

std::vector<WeightMapping> get_weight_mappings(Model& model) {
  Strings shared = {"encoder.embed_tokens.weight", "decoder.embed_tokens.weight"};
  if (model.head().weight->name() == "tokens") shared.emplace_back("lm_head.weight");
  return map_weight_names(
      model,
      {{"^tokens", "shared.weight"},
       {"^head", "lm_head.weight"},
       {"distances", "block.0.layer.0.SelfAttention.relative_attention_bias.weight"},
       {"final_norm", "final_layer_norm"},
       {"blocks", "block"},
       {"\\.attention_norm", ".layer.0.layer_norm"},
       {"\\.attention\\.", ".layer.0.SelfAttention."},
       {"cross_norm", "layer.1.layer_norm"},
       {"cross\\.", "layer.1.EncDecAttention."},
       {"^(encoder.*)mlp", "$1layer.1.mlp"},
       {"^(decoder.*)mlp", "$1layer.2.mlp"},
       {"mlp_norm", "layer_norm"},
       {"mlp.in",
        model.dimensions().stack.mlp.gated ? "DenseReluDense.wi_{0,1}" : "DenseReluDense.wi"},
       {"mlp.out", "DenseReluDense.wo"},
       {"\\.qkv", ".{q,k,v}"},
       {"\\.kv", ".{k,v}"},
       {"\\.out", ".o"}},
      {{"tokens", shared}});
}

}  // namespace tandem::models::t5
