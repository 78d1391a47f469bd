# Pretrains T5 base from scratch with span corruption, with t5-experiments' settings for four devices.
#
# You supply the shards, with one {"text": ...} record per line.
model: {config: google-t5/t5-base}
data:
  train: data/shards/*.jsonl
  holdout: 0
  parse_special_tokens: false  # web text may contain special tokens' strings
  objective: span_corruption
  isolate_documents: false
  length: 512
  target_length: 192
train: {steps: 1_000_000, batch: 128, precision: fp32}
optimizer: {name: adamw, lr: 5.0e-5, weight_decay: 1.0e-5, clip_norm: 0}
schedule: {name: constant, warmup: 0}
# For Adafactor, t5-experiments suggests
#   optimizer: {name: adafactor, lr: 1.0e-3, scale_parameter: true, weight_decay: 0, clip_norm: 0}
#   schedule: {name: constant, warmup: 10_000}
checkpoint: {every: 75_000, keep_every: 75_000, keep_best: false}
log: {every: 500}
output: runs/t5-base
