// The state-dict keys of ALBERT in Hugging Face files, and of LeanAlbert in sahajBERT's.
#include "tandem/models/albert/albert.h"

namespace tandem::models::albert {

std::vector<WeightMapping> get_weight_mappings(Model& model) {
  const bool lean = model.config().get_string("model_type", "") == "lean_albert";
  const bool tied = model.head().weight->name() == "tokens";
  std::map<std::string, Strings> aliases;
  if (tied) {
    aliases = {{"tokens", {"predictions.decoder.weight"}},
               {"head_bias", {"predictions.decoder.bias"}}};
  }
  auto mappings = map_weight_names(
      model,
      {{"^head$", "predictions.decoder.weight"},
       {"^head_bias", tied ? "predictions.bias" : "predictions.decoder.bias"},
       {"^transform_norm", "predictions.LayerNorm"},
       {"^transform", "predictions.dense"},
       {"^order_head$", "sop_classifier.classifier.weight"},
       {"^order_bias", "sop_classifier.classifier.bias"},
       {"^pooler", "albert.pooler"},
       {"^tokens", "albert.embeddings.word_embeddings.weight"},
       {"^positions", "albert.embeddings.position_embeddings.weight"},
       {"^types", "albert.embeddings.token_type_embeddings.weight"},
       {"^embedding_norm", lean ? "albert.embeddings.layernorm" : "albert.embeddings.LayerNorm"},
       {"^widen", "albert.encoder.embedding_hidden_mapping_in"},
       {"^final_norm", "albert.encoder.post_layer_norm"},
       {R"(^groups\.(\d+))", "albert.encoder.albert_layer_groups.$1.albert_layers"},
       {"attention_norm", lean ? "attention.layer_norm" : "attention.LayerNorm"},
       {"qkv", lean ? "dense_qkv" : "{query,key,value}"},
       {"attention.out", lean ? "attention.dense_out" : "attention.dense"},
       {"mlp_norm", lean ? "ffn.layer_norm" : "full_layer_layer_norm"},
       {"mlp.in", lean ? "ffn.dense_i2h" : "ffn"},
       {"mlp.out", lean ? "ffn.dense_h2o" : "ffn_output"}},
      aliases);
  // AlbertForMaskedLM has no pooler and no sentence-order classifier.
  for (WeightMapping& mapping : mappings) {
    mapping.optional =
        mapping.names[0].starts_with("sop_") || mapping.names[0].starts_with("albert.pooler");
    // The official checkpoints store two different biases, and transformers uses the decoder's.
    mapping.last_name_wins = mapping.parameter->name() == "head_bias";
    if (mapping.last_name_wins && !tied) mapping.unused_copy_name = "predictions.bias";
  }
  return mappings;
}

}  // namespace tandem::models::albert
