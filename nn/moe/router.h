#pragma once

#include <quern/nn/module.h>

namespace quern::nn {

enum class Scoring : uint8_t { softmax, sigmoid };

struct RouterOptions {
  int64_t k = 2;  ///< experts for each token
  Scoring scoring = Scoring::softmax;
  bool normalize = true;  ///< a token's weights sum to 1, before `scale`; so with k = 1 only auxiliary losses train it
  double scale = 1;

  /// The experts form equal groups, each ranked by its two best scores, and a token chooses within its `kept_groups`.
  int64_t groups = 1;
  int64_t kept_groups = 1;

  /// Weigh this router's auxiliary losses. To average over a model's layers, divide by their number.
  double balance_loss_coef = 0;  ///< of E * sum(f * p) for each sequence, where f sums to k and p to 1
  double z_loss_coef = 0;        ///< of logsumexp(logits)^2 for each token

  /// Has a bias, which counts in the choice of experts and not in their weights.
  bool bias = false;
  /// How far a Balancer moves each bias in a step, unless it or the router's weight is frozen.
  double bias_update_rate = 0;
  Init init = Init::normal(0.02);
};

/// What Experts takes. Hooks see these two as outputs 0 and 1.
struct Routing {
  Tensor chosen;   ///< i32 [tokens, k]; -1 for padding
  Tensor weights;  ///< f32 [tokens, k]

  auto tensors() { return std::tie(chosen, weights); }
};

/// Chooses experts for each token of x[..., seq, width], in f32 whatever the model's dtype. `positions`, optional,
/// is as in Batch: padding goes to no expert, and so counts in no loss and no load.
class Router final : public ModuleOf<Routing(const Tensor& x, const Tensor& positions)> {
 public:
  Router(int64_t experts, int64_t width, const RouterOptions& options = {});

  using ModuleOf::operator();
  Routing operator()(const Tensor& x) { return (*this)(x, {}); }

  int64_t experts() const { return weight_.shape()[0]; }
  const RouterOptions& options() const { return options_; }
  const Parameter& weight() const { return weight_; }
  /// Absent unless the options ask for it.
  const Parameter& bias() const { return bias_; }

 private:
  Routing forward(const Tensor& x, const Tensor& positions) override;
  Tensor choose(const Tensor& scores) const;
  Tensor balance_loss(const Tensor& scores, const Tensor& chosen, const Tensor& real, int64_t seq) const;

  RouterOptions options_;
  Parameter weight_;
  Parameter bias_;
};

}  // namespace quern::nn
