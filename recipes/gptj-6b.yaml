# GPT-J 6B with the settings of mesh-transformer-jax's 6B_roto_256.json. Its weights, gradients and
# optimizer state take over 100 GiB on one device.
#
# You supply the .index files. Each lists TFRecord files whose records contain 2,049 GPT-2 token ids.
model:
  set:
    model_type: gptj
    n_layer: 28
    n_embd: 4096
    n_head: 16
    n_positions: 2048
    vocab_size: 50400
    norm: layernorm
    position_embedding: rotary
    rotary_dim: 64
    block: parallel
    z_loss: 1.0e-4
    embedding_bias: true
    init: mesh
  dropout: 0
tokenizer: openai-community/gpt2
data:
  train: data/pile.train.index
  validation: {pile: data/pile.val.index, owt: data/openwebtext2_new_inputs.val.index}
  format: tfrecord
  length: 2048
  isolate_documents: false
  shuffle: false
train: {steps: 350_000, batch: 512, precision: bf16}
optimizer: {name: adamw, lr: 1.2e-4, weight_decay: 0.1, clip_norm: 1}
schedule: {name: cosine, warmup: 3000, steps: 303_000, end_lr: 1.2e-5}
eval:
  every: 500
  limit: 3200
  tasks: [lambada, piqa, hellaswag, winogrande, mathqa, pubmedqa]
checkpoint: {every: 500, keep_last: 3, keep_every: 10_000, keep_best: false}
log: {every: 1}
output: runs/gptj-6b
