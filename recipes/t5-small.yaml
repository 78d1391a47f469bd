# A small byte-level version of t5-base.yaml, which trains with span corruption and Adafactor on
# Tandem's docs and source code.
model:
  set: {model_type: t5, d_model: 128, d_kv: 32, num_heads: 4, d_ff: 512, num_layers: 3}
  dropout: 0
tokenizer: bytes
data:
  train: [$RECIPE_DIR/../docs, $RECIPE_DIR/../src/**/*.h, $RECIPE_DIR/../src/**/*.cpp]
  parse_special_tokens: false  # these files contain special tokens' strings
  length: 128
train: {steps: 1000, batch: 16}
optimizer: {name: adafactor, scale_parameter: true, weight_decay: 0}
schedule: {name: inverse_sqrt, warmup: 100}
eval: {every: 250}
log: {every: 50}
output: runs/t5-small
