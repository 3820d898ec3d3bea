# Llama 3 8B from random weights, for 8 GPUs of 80 GB. Make the tokens with `train prepare`.
model:
  model_type: llama
  vocab_size: 128256
  hidden_size: 4096
  intermediate_size: 14336
  num_hidden_layers: 32
  num_attention_heads: 32
  num_key_value_heads: 8
  max_position_embeddings: 8192
  rope_theta: 500000
  rms_norm_eps: 1e-5
  tie_word_embeddings: false
  bos_token_id: 128000
  eos_token_id: 128001

data:
  train: data/llama3/*.bin
  seq_len: 8192

training:
  steps: 100000
  global_batch_size: 128
  micro_batch_size: 1

optimizer: {lr: 3e-4}
lr_scheduler: {warmup_steps: 2000, min_lr: 3e-5}
