#pragma once

#include <quern/nn/layers.h>
#include <quern/nn/models/decoder_config.h>
#include <quern/nn/models/sublayer.h>

namespace quern::nn {

/// The feed-forward layer: gated, except in GPT-2.
class Mlp final : public Sublayer {
 public:
  Mlp(const DecoderConfig& config, int64_t hidden_width);

 private:
  Tensor forward(const Tensor& x, const Tensor& residual, const Context& context) override;

  Tensor transform(const Tensor& x, const Tensor& residual) const;

  const DecoderConfig& config_;
  JointLinear in_;
  JointLinear out_;
};

}  // namespace quern::nn
