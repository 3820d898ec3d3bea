#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace quern::nn {

enum class Family : uint8_t { llama, qwen2, qwen3, gpt2, mixtral, qwen3_moe, deepseek_v3 };
enum class Activation : uint8_t { silu, gelu, gelu_tanh, relu };
/// How the experts' loads are kept even: by an auxiliary loss, by a bias on the router's choice, or not at all.
enum class Balancing : uint8_t { aux, bias, none };

struct RopeConfig {
  std::vector<float> frequencies;  ///< radians per position, for each pair of a head; empty for learned positions
  float amplitude = 1;             ///< scales the cosines and sines, as YaRN does
};

/// What the decoder is built from, in one vocabulary for every family.
struct DecoderConfig {
  Family family = Family::llama;
  int64_t vocab_size = 0;
  int64_t width = 0;
  int64_t mlp_width = 0;
  int64_t layers = 0;
  int64_t heads = 0;
  int64_t key_heads = 0;
  int64_t head_dim = 0;
  int64_t max_positions = 0;   ///< a limit only where positions are learned
  int64_t padding_token = -1;  ///< its embedding starts at zero and gets no gradient from lookups; -1 for none

  Activation activation = Activation::silu;
  RopeConfig rope;
  float norm_eps = 0;
  float attention_scale = 0;
  float init_std = 0;

  bool qkv_bias = false;
  bool attention_out_bias = false;
  bool mlp_bias = false;
  bool tie_embeddings = false;

  float embedding_dropout = 0;
  float attention_dropout = 0;
  float residual_dropout = 0;

  int64_t experts = 0;  ///< routed ones, in each layer that has them; 0 for a dense model
  Balancing balancing = Balancing::aux;
  float bias_update_rate = 1e-3F;
  float z_loss_coef = 0;

  /// The config.json from which transformers builds this same model.
  std::string json;
};

}  // namespace quern::nn
