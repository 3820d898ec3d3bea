#pragma once

#include <quern/nn/layers.h>
#include <quern/nn/models/rotary.h>

namespace quern::nn {

/// DeepSeek's causal self-attention. Keys and values, and optionally queries, pass through a narrow latent vector.
/// RoPE turns only the end of each head, which in the keys is the same for all heads.
class LatentAttention final : public Sublayer {
 public:
  LatentAttention(const DecoderConfig& config, const LatentConfig& latent, std::shared_ptr<RotaryTable> rotary);

 private:
  Tensor forward(const Tensor& x, const Tensor& residual, const Context& context) override;
  Tensor rotate(const Tensor& heads, const Tensor& angles) const;

  const DecoderConfig& config_;
  LatentConfig latent_;
  std::shared_ptr<RotaryTable> rotary_;
  std::function<Tensor(const Tensor&)> queries_;
  Linear& compress_;
  RmsNorm& norm_;
  Linear& expand_;
  Linear& out_;
};

}  // namespace quern::nn
