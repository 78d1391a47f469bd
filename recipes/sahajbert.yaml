# LeanAlbert on Bengali with sahajBERT's settings: whole-word masking, sentence-order prediction and
# LAMB.
#
# You supply the two corpora, and a Unigram tokenizer of 32,000 pieces with [CLS], [SEP] and [MASK].
model:
  set:
    model_type: lean_albert
    vocab_size: 32000
    embedding_size: 128
    hidden_size: 2048
    num_hidden_layers: 24
    num_attention_heads: 16
    intermediate_size: 8192
    max_position_embeddings: 512
tokenizer: data/tokenizer
data:
  mixture: {wikipedia: data/wikipedia-bn, oscar: data/oscar-bn}
  weights: {wikipedia: 0.23, oscar: 0.77}
  parse_special_tokens: false  # web text may contain special tokens' strings
  objective: masked
  length: 512
train: {steps: 15_625, batch: 16_384}
optimizer: {name: lamb, lr: 5.0e-3, eps: 1.0e-6, weight_decay: 0.01, clamp: 10_000, debias: true}
schedule: {name: linear, warmup: 3125}
checkpoint: {every: 10}
log: {every: 1}
output: runs/sahajbert
