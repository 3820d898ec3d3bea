#pragma once

#include <quern/nn/models/mlp.h>
#include <quern/nn/moe/experts.h>
#include <quern/nn/moe/router.h>

namespace quern::nn {

/// The feed-forward layer of a sparse block: routed experts, plus any shared ones that every token passes through.
class Mixture final : public Sublayer {
 public:
  explicit Mixture(const DecoderConfig& config);

 private:
  Tensor forward(const Tensor& x, const Tensor& residual, const Context& context) override;

  Router& router_;
  Experts& experts_;
  Mlp* shared_ = nullptr;
};

}  // namespace quern::nn
