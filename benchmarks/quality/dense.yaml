# FP8's quality gate: 52 million tokens. Give data.train, data.tokenizer and training.precision.
model:
  model_type: llama
  num_hidden_layers: 6
  hidden_size: 512
  intermediate_size: 1536
  num_attention_heads: 8
data: {validation_fraction: 0.02, seq_len: 512}
training: {steps: 1600, global_batch_size: 64}
optimizer: {lr: 1.5e-3}
lr_scheduler: {warmup_steps: 100}
checkpoint: {interval: 1600}
eval: {interval: 1600}
logging: {interval: 200}
