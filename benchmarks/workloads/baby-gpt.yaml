model:
  model_type: gpt2
  vocab_size: 256
  n_embd: 384
  n_layer: 6
  n_head: 6
  n_positions: 256
  attn_pdrop: 0
  embd_pdrop: 0
  resid_pdrop: 0
data: {seq_len: 256}
training: {global_batch_size: 64, micro_batch_size: 64}
