#pragma once

#include <quern/nn/layers.h>
#include <quern/nn/models/rotary.h>

namespace quern::nn {

/// Causal self-attention over x[batch, seq, width], with grouped keys. `rotary` is null where positions are learned.
class SelfAttention final : public Sublayer {
 public:
  SelfAttention(const DecoderConfig& config, std::shared_ptr<RotaryTable> rotary);

 private:
  Tensor forward(const Tensor& x, const Tensor& residual, const Context& context) override;
  Tensor attend(const Tensor& qkv, const Context& context) const;

  const DecoderConfig& config_;
  std::shared_ptr<RotaryTable> rotary_;
  JointLinear qkv_;
  Linear& out_;
  Parameter query_norm_;
  Parameter key_norm_;
};

}  // namespace quern::nn
