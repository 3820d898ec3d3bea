# nanoGPT's GPU run on tinyshakespeare, which is data/tinyshakespeare/input.txt of github.com/karpathy/char-rnn.
model:
  model_type: gpt2
  n_layer: 6
  n_head: 6
  n_embd: 384
  n_positions: 256
  attn_pdrop: 0.2
  embd_pdrop: 0.2
  resid_pdrop: 0.2

data:
  train: data/tinyshakespeare.txt
  validation_fraction: 0.1
  seq_len: 256

training:
  steps: 5000
  global_batch_size: 64

optimizer: {lr: 1e-3, betas: [0.9, 0.99], weight_decay: 0.1}
lr_scheduler: {type: cosine, warmup_steps: 100, min_lr: 1e-4}
eval: {interval: 250}
logging: {interval: 250}
