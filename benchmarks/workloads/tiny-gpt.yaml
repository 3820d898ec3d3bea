model:
  model_type: gpt2
  vocab_size: 256
  n_embd: 128
  n_layer: 4
  n_head: 4
  n_positions: 64
  attn_pdrop: 0
  embd_pdrop: 0
  resid_pdrop: 0
data: {seq_len: 64}
training: {global_batch_size: 12, micro_batch_size: 12}
run: {device: cpu}
