model:
  model_type: qwen3
  vocab_size: 151936
  hidden_size: 1024
  intermediate_size: 3072
  num_hidden_layers: 28
  num_attention_heads: 16
  num_key_value_heads: 8
  head_dim: 128
  rope_theta: 1000000
  tie_word_embeddings: true
data: {seq_len: 4096}
training: {global_batch_size: 32, micro_batch_size: 8}
