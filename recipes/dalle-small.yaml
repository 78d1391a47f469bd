# A small version of dalle.yaml. It trains an image tokenizer, and then a model that generates images
# of colored shapes.
#
#   tandem generate runs/dalle-small --prompt "a red circle" --samples 8 --output red.png
#
# For your own images, set data.train to their directory, here and in a copy of vqgan-small.yaml.
model:
  set:
    model_type: dalle
    text_length: 24
    hidden_size: 128
    num_hidden_layers: 5
    num_attention_heads: 4
    head_dim: 32
    intermediate_size: 256
  image_tokenizer: $RECIPE_DIR/vqgan-small.yaml
tokenizer: bytes
data: {train: "generated:shapes"}
train: {steps: 1200, batch: 24}
optimizer: {lr: 4.0e-3, weight_decay: 0.1}
schedule: {name: cosine, warmup: 50}
eval: {every: 300}
log: {every: 100}
sample:
  images: 8
  prompt: |
    a red circle
    a green square
    a blue triangle
output: runs/dalle-small
