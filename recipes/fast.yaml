# The fastest measured recipe from random weights to a low loss on a CPU: rotary embeddings, QK-norm,
# zero-initialized output projections, and Muon. See docs/performance/speed.md.
#
# Unmodified, it trains on Tandem's docs and source code. For your text, set data.train and a tokenizer,
# such as one from `tandem train-tokenizer --size 8192`. Use a larger batch size for larger runs.
model:
  set:
    model_type: qwen3
    init: zero_outputs
    initializer_range: 0.01
    hidden_size: 256
    intermediate_size: 704
    num_hidden_layers: 4
    num_attention_heads: 4
    num_key_value_heads: 4
    head_dim: 64
    max_position_embeddings: 256
    tie_word_embeddings: false
tokenizer: bytes
data:
  train: [$RECIPE_DIR/../docs, $RECIPE_DIR/../src/**/*.h, $RECIPE_DIR/../src/**/*.cpp]
  parse_special_tokens: false  # these files contain special tokens' strings
  length: 256
train: {tokens: 1_000_000, batch: 8}
optimizer: {name: muon, lr: 5.0e-3, adamw_lr: 8.0e-3, momentum: 0.8, beta2: 0.95, weight_decay: 0.1}
schedule: {name: warmup_stable_decay, warmup: 0, decay_share: 0.6}
log: {every: 50}
sample: {prompt: "// The ", tokens: 120}
output: runs/fast
