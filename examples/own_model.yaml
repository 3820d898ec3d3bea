model: {model_type: glances, width: 48}
data: {train: docs/*.md, validation_fraction: 0.05, seq_len: 64}
training: {steps: 300, global_batch_size: 24, micro_batch_size: 6}
optimizer: {lr: 6e-3}
logging: {interval: 50}
