# DALL-E with dalle-hivemind's settings: 64 layers that share five sets of weights, trained on LAION's
# captions and VQGAN codes with 8-bit LAMB. It is intended for `tandem swarm init`.
#
# To generate images, set model.image_tokenizer, or pass --image-tokenizer to `generate`. Use
# taming-transformers' Gumbel f8 checkpoint with 8,192 codes.
model:
  set:
    model_type: dalle
    text_length: 256
    image_side: 32
    image_codes: 8192
    hidden_size: 1024
    num_hidden_layers: 64
    num_attention_heads: 16
    head_dim: 64
    attention_cycle: row column row row
    last_attention: window
tokenizer: google-t5/t5-small
data: {train: "hf://datasets/laion/laion_100m_vqgan_f8"}
train: {steps: 31_250, batch: 4096}
optimizer:
  {name: lamb, bits: 8, lr: 2.5e-3, beta2: 0.96, eps: 1.0e-6, weight_decay: 0.045, clip_norm: 4, debias: false}
schedule: {name: linear, warmup: 3125}
swarm: {codec: size_adaptive, overlap: true}
checkpoint: {every: 10}
log: {every: 1}
output: runs/dalle
