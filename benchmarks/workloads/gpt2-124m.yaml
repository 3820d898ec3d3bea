model:
  model_type: gpt2
  vocab_size: 50257
  n_embd: 768
  n_layer: 12
  n_head: 12
  n_positions: 1024
  attn_pdrop: 0
  embd_pdrop: 0
  resid_pdrop: 0
data: {seq_len: 1024}
training: {global_batch_size: 128, micro_batch_size: 64}
