# A small byte-level version of gptj-6b.yaml, which trains on Tandem's docs and source code.
model:
  set:
    model_type: gptj
    n_layer: 4
    n_embd: 128
    n_head: 4
    n_positions: 256
    rotary_dim: 16
    z_loss: 1.0e-4
    embedding_bias: true
    init: mesh
tokenizer: bytes
data:
  train: [$RECIPE_DIR/../docs, $RECIPE_DIR/../src/**/*.h, $RECIPE_DIR/../src/**/*.cpp]
  parse_special_tokens: false  # these files contain special tokens' strings
train: {steps: 1000, batch: 8}
optimizer: {lr: 3.0e-3, weight_decay: 0.1}
schedule: {name: cosine, warmup: 50, steps: 900, end_lr: 3.0e-4}
eval: {every: 250}
log: {every: 50}
sample: {prompt: "// The ", tokens: 120}
output: runs/gptj-small
