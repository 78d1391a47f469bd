# Fine-tunes GPT-2 to write a story from a prompt and each paragraph's keywords, with Outline2Story's
# settings for three devices.
#
# You supply WritingPrompts: {train,valid}.wp_source and .wp_target. For WikiPlots, use the directory
# of `titles` and `plots` in both paths, set the format to wikiplots, and train for 300,001 steps.
model: {from: openai-community/gpt2}
data:
  train: data/writingPrompts/train
  validation: data/writingPrompts/valid
  format: writing_prompts
  objective: story
  story: m
  length: 1024
train: {steps: 425_001, batch: 6}
# To start with a larger batch size and a shorter sequence length:
#   first_stage: {share: 0.3, batch: 12, length: 512}
optimizer: {name: adamw, lr: 5.0e-5, eps: 1.0e-6, weight_decay: 0, clip_norm: 0}
schedule: {name: linear, warmup: 5000}
eval: {limit: 2000}
checkpoint: {every: 50_000}
log: {every: 1}
output: runs/stories
