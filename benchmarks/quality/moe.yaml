# Goes after dense.yaml.
model:
  model_type: qwen3_moe
  head_dim: 64
  num_experts: 16
  num_experts_per_tok: 2
  moe_intermediate_size: 512
  norm_topk_prob: true
  router_aux_loss_coef: 0.01
