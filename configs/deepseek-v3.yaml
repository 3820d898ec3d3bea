# DeepSeek-V3 from random weights, without its multi-token prediction, for 1,024 GPUs of 80 GB: 8 stages, experts
# over 64. Make the tokens with `train prepare`.
model:
  model_type: deepseek_v3
  vocab_size: 129280
  hidden_size: 7168
  intermediate_size: 18432
  num_hidden_layers: 61
  first_k_dense_replace: 3
  num_attention_heads: 128
  num_key_value_heads: 128
  q_lora_rank: 1536
  kv_lora_rank: 512
  qk_nope_head_dim: 128
  qk_rope_head_dim: 64
  v_head_dim: 128
  n_routed_experts: 256
  n_shared_experts: 1
  num_experts_per_tok: 8
  moe_intermediate_size: 2048
  n_group: 8
  topk_group: 4
  norm_topk_prob: true
  routed_scaling_factor: 2.5
  max_position_embeddings: 4096
  rope_theta: 10000
  tie_word_embeddings: false
  bos_token_id: 0
  eos_token_id: 1

data:
  train: data/deepseek/*.bin
  seq_len: 4096

training:
  steps: 100000
  global_batch_size: 15360
  micro_batch_size: 1
  recompute: full

optimizer: {lr: 2.2e-4}
lr_scheduler: {warmup_steps: 2000, min_lr: 2.2e-5}
parallelism: {pp: 8, ep: 64}
