model:
  model_type: qwen3_moe
  vocab_size: 50304
  hidden_size: 2048
  num_hidden_layers: 6
  num_attention_heads: 16
  num_key_value_heads: 4
  head_dim: 128
  num_experts: 64
  num_experts_per_tok: 8
  moe_intermediate_size: 1024
  norm_topk_prob: true
  router_aux_loss_coef: 0.01
  rope_theta: 1000000
data: {seq_len: 4096}
training: {global_batch_size: 32, micro_batch_size: 8}
