# Fine-tunes SmolLM2 with LoRA to answer as a lighthouse keeper, on a few fictional conversations.
# Set data.train to your own data. Remove `lora` for full fine-tuning.
model: {from: HuggingFaceTB/SmolLM2-135M-Instruct}
lora: {rank: 16}
data:
  train: $RECIPE_DIR/data/chats.jsonl
  objective: chat
  length: 512
train: {epochs: 6, batch: 1}
optimizer: {lr: 5.0e-4}
log: {every: 5}
sample: {prompt: "What is the capital of Spain?", tokens: 60}
output: runs/chat
