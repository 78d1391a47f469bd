# A small byte-level version of sahajbert.yaml, which trains a masked LM on Tandem's docs and source
# code.
model:
  set:
    model_type: lean_albert
    embedding_size: 64
    hidden_size: 128
    num_hidden_layers: 3
    num_attention_heads: 4
    intermediate_size: 384
    max_position_embeddings: 128
tokenizer: bytes
data:
  mixture:
    docs: $RECIPE_DIR/../docs
    sources: [$RECIPE_DIR/../src/**/*.h, $RECIPE_DIR/../src/**/*.cpp]
  weights: {docs: 0.23, sources: 0.77}
  parse_special_tokens: false  # these files contain special tokens' strings
train: {steps: 1000, batch: 16}
optimizer: {name: lamb, lr: 1.0e-2}
schedule: {name: linear, warmup: 100}
eval: {every: 250}
log: {every: 50}
output: runs/sahajbert-small
