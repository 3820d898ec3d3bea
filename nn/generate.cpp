#include <algorithm>
#include <cmath>

#include <quern/core/kernels/philox.h>
#include <quern/nn/generate.h>
#include <quern/nn/models/kv_cache.h>

namespace quern::nn {
namespace {

/// `index` counts the tokens chosen so far. With the seed, it alone decides the draw.
int32_t choose(const std::vector<float>& logits, const GenerateOptions& options, int64_t index) {
  require(std::ranges::all_of(logits, [](float logit) { return std::isfinite(logit); }),
          "generate: the model's logits for token {} are not finite", index + 1);
  const auto best = std::ranges::max_element(logits);
  if (options.temperature == 0) return static_cast<int32_t>(best - logits.begin());

  std::vector<double> sums;
  sums.reserve(logits.size());
  for (double sum = 0; const float logit : logits)
    sums.push_back(sum += std::exp((logit - *best) / options.temperature));
  const double draw = philox(options.seed, index)[0] * 0x1p-32 * sums.back();
  return static_cast<int32_t>(std::ranges::upper_bound(sums, draw) - sums.begin());
}

}  // namespace

std::vector<int32_t> generate(Decoder& model, std::span<const int32_t> prompt, const GenerateOptions& options) {
  const DecoderConfig& config = model.config();
  const int64_t window = options.window > 0 ? options.window : config.max_positions;
  const int64_t choices = options.vocab_size > 0 ? std::min(options.vocab_size, config.vocab_size) : config.vocab_size;
  require(!prompt.empty(), "generate: the prompt needs at least one token");
  require(options.temperature >= 0, "generate: the temperature cannot be {}", options.temperature);
  require(window > 0, "generate: the model has no max_positions, so it needs a window");

  const Evaluation evaluation;
  const Device device = model.parameters().front().value().device();
  std::vector<int32_t> text(prompt.begin(), prompt.end());
  KvCache cache;
  int64_t unseen = std::min(std::ssize(text), window);
  for (int64_t index = 0; index < options.max_tokens; ++index, unseen = 1) {
    // A token's keys depend on its position and on all before it, so a cache cannot slide: it starts again.
    if (cache.length() == window) {
      cache = {};
      unseen = ceil_div(window, 2);
    }
    const Tensor ids = Tensor::from_ints({text.end() - unseen, text.end()}, {1, unseen}, device);
    const Tensor logits = model({.inputs = ids, .cache = &cache});
    const int32_t token = choose(slice(logits, 2, 0, choices).values(), options, index);
    if (std::ranges::contains(options.stop_tokens, token)) break;
    text.push_back(token);
    if (options.on_token && !options.on_token(token)) break;
  }
  return {text.begin() + std::ssize(prompt), text.end()};
}

}  // namespace quern::nn
