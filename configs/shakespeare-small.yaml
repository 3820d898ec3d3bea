# nanoGPT's CPU run on tinyshakespeare, which is data/tinyshakespeare/input.txt of github.com/karpathy/char-rnn.
model:
  model_type: gpt2
  n_layer: 4
  n_head: 4
  n_embd: 128
  n_positions: 64
  attn_pdrop: 0
  embd_pdrop: 0
  resid_pdrop: 0

data:
  train: data/tinyshakespeare.txt
  validation_fraction: 0.1
  seq_len: 64

training:
  steps: 2000
  global_batch_size: 12

optimizer: {lr: 1e-3, betas: [0.9, 0.99], weight_decay: 0.1}
lr_scheduler: {type: cosine, warmup_steps: 100, min_lr: 1e-4}
eval: {interval: 250}
logging: {interval: 50}
