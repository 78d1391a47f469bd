# A small image tokenizer that encodes 32 x 32 pixels as 8 x 8 codes. dalle-small.yaml trains it first.
#
# For your own images, set data.train to their directory. This model needs no captions.
model:
  set:
    model_type: vqgan
    resolution: 32
    ch: 32
    ch_mult: "[1, 1, 1]"
    attn_resolutions: "[]"
    num_res_blocks: 1
    z_channels: 32
    embed_dim: 4
    n_embed: 128
data: {train: "generated:shapes"}
train: {steps: 800, batch: 8}
optimizer: {lr: 2.0e-3}
schedule: {name: cosine, warmup: 30}
log: {every: 100}
output: runs/vqgan-small
