# The quick start: a small Llama learns, byte by byte, from Quern's own manual and headers.
run:
  sample_tokens: 400
  allow_edited_data: true

model:
  model_type: llama
  num_hidden_layers: 2
  hidden_size: 96
  intermediate_size: 256
  num_attention_heads: 3

data:
  train: [README.md, docs/*.md, core/*.h, core/kernels/*.h, autograd/*.h, nn/*.h, dist/*.h]
  validation_fraction: 0.05
  seq_len: 64

training:
  steps: 800
  global_batch_size: 24

optimizer: {lr: 6e-3}
lr_scheduler: {warmup_steps: 40, min_lr: 3e-4}
eval: {interval: 200}
logging: {interval: 50}
