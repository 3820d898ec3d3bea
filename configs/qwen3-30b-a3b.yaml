# Qwen3-30B-A3B from random weights, for 16 GPUs of 80 GB: experts over 8. Make the tokens with `train prepare`.
model:
  model_type: qwen3_moe
  vocab_size: 151936
  hidden_size: 2048
  num_hidden_layers: 48
  num_attention_heads: 32
  num_key_value_heads: 4
  head_dim: 128
  num_experts: 128
  num_experts_per_tok: 8
  moe_intermediate_size: 768
  norm_topk_prob: true
  router_aux_loss_coef: 0.001
  max_position_embeddings: 40960
  rope_theta: 1000000
  tie_word_embeddings: false
  bos_token_id: 151643
  eos_token_id: 151645

data:
  train: data/qwen3/*.bin
  seq_len: 4096

training:
  steps: 100000
  global_batch_size: 256
  micro_batch_size: 1

optimizer: {lr: 3e-4}
lr_scheduler: {warmup_steps: 2000, min_lr: 3e-5}
parallelism: {ep: 8}
