#pragma once

#include <functional>
#include <span>
#include <vector>

#include <quern/nn/models/decoder.h>

namespace quern::nn {

struct GenerateOptions {
  int64_t max_tokens = 100;
  double temperature = 0;  ///< 0 always takes the likeliest token
  uint64_t seed = 0;
  std::vector<int32_t> stop_tokens;  ///< one of these ends the text, and is no part of it
  int64_t vocab_size = 0;            ///< only the ids below this are chosen; 0 for all of the model's
  /// The most tokens that the model sees; 0 for its `max_positions`. It sees only the end of a longer prompt, and when
  /// the window is full, it goes on from the later half.
  int64_t window = 0;
  /// Gets each token as soon as it is chosen. By giving false it ends the text.
  std::function<bool(int32_t token)> on_token;
};

/// The tokens that follow `prompt`, found with a KvCache. The model must be whole on this process.
std::vector<int32_t> generate(Decoder& model, std::span<const int32_t> prompt, const GenerateOptions& options = {});

}  // namespace quern::nn
