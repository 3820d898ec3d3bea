# A small mixture of experts with everything on at once. It wants 8 ranks: 2 stages of 4 shards, experts over 2.
# The text is data/tinyshakespeare/input.txt of github.com/karpathy/char-rnn.
model:
  model_type: qwen3_moe
  num_hidden_layers: 4
  hidden_size: 96
  num_attention_heads: 3
  head_dim: 32
  num_experts: 8
  num_experts_per_tok: 2
  moe_intermediate_size: 96
  norm_topk_prob: true
  router_aux_loss_coef: 0.02

data:
  train: data/tinyshakespeare.txt
  validation_fraction: 0.1
  seq_len: 64

training:
  steps: 400
  global_batch_size: 32
  micro_batch_size: 2

optimizer: {lr: 3e-3}
lr_scheduler: {warmup_steps: 40, min_lr: 3e-4}
parallelism: {pp: 2, ep: 2}
eval: {interval: 200}
logging: {interval: 20}
