model:
  model_type: llama
  vocab_size: 128256
  hidden_size: 2048
  intermediate_size: 8192
  num_hidden_layers: 16
  num_attention_heads: 32
  num_key_value_heads: 8
  head_dim: 64
  rope_theta: 500000
  rms_norm_eps: 1e-5
  tie_word_embeddings: true
data: {seq_len: 2048}
training: {global_batch_size: 64, micro_batch_size: 16}
