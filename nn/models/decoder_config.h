#pragma once

#include <cstdint>
#include <optional>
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

  bool operator==(const RopeConfig&) const = default;
};

/// See LatentAttention. Of a query or key head's `head_dim`, RoPE turns the last `rotated_dim`.
struct LatentConfig {
  int64_t query_rank = 0;  ///< 0: the queries have no latent vector
  int64_t key_value_rank = 0;
  int64_t rotated_dim = 0;
  int64_t value_dim = 0;
  bool interleaved = false;  ///< RoPE's pairs are neighbours

  bool operator==(const LatentConfig&) const = default;
};

/// See RouterOptions.
struct RoutingConfig {
  int64_t k = 0;
  int64_t groups = 1;
  int64_t kept_groups = 1;
  bool normalize = true;
  float scale = 1;

  bool operator==(const RoutingConfig&) const = default;
};

/// What the decoder is built from, in one vocabulary for every family. hf::parse_config fills it in.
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
  std::optional<LatentConfig> latent;
  float norm_eps = 0;
  float attention_scale = 0;
  float init_std = 0.02F;

  bool qkv_bias = false;
  bool attention_out_bias = false;
  bool mlp_bias = false;
  bool tie_embeddings = false;

  float embedding_dropout = 0;
  float attention_dropout = 0;
  float residual_dropout = 0;

  int64_t experts = 0;  ///< routed ones, in each layer that has them; 0 for a dense model
  int64_t shared_experts = 0;
  int64_t expert_width = 0;
  std::vector<int64_t> sparse_layers;  ///< those that have experts, in order
  RoutingConfig routing;
  Balancing balancing = Balancing::aux;
  float aux_loss_coef = 0;
  float bias_update_rate = 1e-3F;
  float z_loss_coef = 0;

  /// DeepSeek's multi-token layers, which follow the others in a pretrained folder. They are not built.
  int64_t prediction_layers = 0;

  /// The config.json from which transformers builds this same model.
  std::string json;

  bool operator==(const DecoderConfig&) const = default;
};

}  // namespace quern::nn
