# Trains a small byte-level model on Tandem's docs and source code.
#
# To fine-tune GPT-2 on your files instead, change `output`, and set `model` and `data` to
#   model: {from: openai-community/gpt2}
#   data: {train: [corpus/*.txt]}
# The default tokenizer, sequence length and learning rate depend on the model.
model: {config: $RECIPE_DIR/models/tiny-gpt2.json}
data:
  train: [$RECIPE_DIR/../docs, $RECIPE_DIR/../src/**/*.h, $RECIPE_DIR/../src/**/*.cpp]
  parse_special_tokens: false  # these files contain special tokens' strings
train: {tokens: 1_000_000}
log: {every: 50}
sample: {prompt: "// The ", tokens: 120}
output: runs/demo
