# A small version of stories.yaml: DistilGPT-2, from the Hugging Face Hub, on 24 very short stories
# that a language model wrote for this recipe. After training, try
#   tandem generate runs/stories-small --prompt "A baker finds a key." --outline "brass key, flour"
model: {from: distilbert/distilgpt2}
data:
  train: $RECIPE_DIR/data/stories.jsonl
  objective: story
  story: m
  length: 512
  holdout: 0.15
train: {steps: 24, batch: 2}
first_stage: {share: 0.25, batch: 4, length: 256}
optimizer: {lr: 1.0e-4, eps: 1.0e-6, weight_decay: 0, clip_norm: 0}
schedule: {name: linear, warmup: 4}
eval: {every: 12}
log: {every: 4}
sample: {prompt: A baker finds a key in a sack of flour., tokens: 80}
output: runs/stories-small
