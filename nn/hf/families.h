// What the readers of the families' configs share, for the files of this folder.
#pragma once

#include <quern/nn/hf/config_reader.h>

namespace quern::nn::hf {

constexpr int64_t max_width = 32768;
constexpr int64_t max_mlp_width = int64_t{1} << 20;
constexpr int64_t max_head_dim = 512;
constexpr int64_t max_layers = 4096;

/// The defaults in which the families that descend from Llama differ.
struct Defaults {
  int64_t vocab_size = 0;
  int64_t width = 4096;
  int64_t mlp_width = 0;
  int64_t layers = 32;
  int64_t heads = 32;
  int64_t max_positions = 0;
  std::optional<int64_t> head_dim;  ///< absent: width over heads
  double norm_eps = 1e-6;
  double rope_theta = 10000;
};

/// All that such a family has, except the size of a head and what follows from it.
DecoderConfig read_decoder(ConfigReader& in, const Defaults& defaults);
/// The same, with heads that RoPE turns whole.
DecoderConfig read_rotary_decoder(ConfigReader& in, const Defaults& defaults);
int64_t read_rotated_dim(ConfigReader& in, const std::string& key, std::optional<int64_t> fallback);
/// Whether Qwen's keys ask for a sliding window.
bool has_sliding_window(ConfigReader& in);

/// Reads either spelling of the RoPE keys, and leaves the older one, which every version of transformers reads.
RopeConfig read_rope(ConfigReader& config, int64_t head_dim, int64_t max_positions, double default_theta);
/// What latent attention multiplies its scores by, to make up for RoPE's scaling. Call it after `read_rope`.
double latent_score_gain(ConfigReader& config);

DecoderConfig read_mixtral(ConfigReader& in);
DecoderConfig read_qwen3_moe(ConfigReader& in);
DecoderConfig read_deepseek_v3(ConfigReader& in);

}  // namespace quern::nn::hf
