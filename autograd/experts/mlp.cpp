#include <algorithm>

#include <quern/autograd/experts.h>
#include <quern/autograd/ops/checks.h>
#include <quern/autograd/products/feed_forward.h>

namespace quern {
namespace {

void check_experts(const ExpertWeights& experts, const Tensor& x) {
  const auto& [gate, up, down] = experts;
  require(!gate.empty() && up.size() == gate.size() && down.size() == gate.size(),
          "expert_mlp: there are {} gates, {} ups and {} downs", gate.size(), up.size(), down.size());
  for (const Tensors* matrices : {&gate, &up, &down}) require_same_device("expert_mlp", x, *matrices);
  const Tensor& first = gate.front();
  require_floating("expert_mlp", first);
  require(first.rank() == 2 && first.numel() > 0 && first.size(1) == x.size(1),
          "expert_mlp: the input {} does not fit the gate {}", x, first);
  const auto fits = [&](const Tensor& matrix, const Shape& shape) {
    return matrix && matrix.dtype() == first.dtype() && matrix.shape() == shape;
  };
  for (size_t e = 0; e < gate.size(); ++e) {
    require(fits(gate[e], first.shape()) && fits(up[e], first.shape()) && fits(down[e], {first.size(1), first.size(0)}),
            "expert_mlp: expert {} has gate {}, up {} and down {}, but the first gate is {}", e, gate[e], up[e],
            down[e], first);
  }
}

}  // namespace

Tensor expert_mlp(const Tensor& x, const Tensor& chosen, const Tensor& weights, const ExpertWeights& experts,
                  int64_t max_rows) {
  require_floating("expert_mlp", x);
  require_choices("expert_mlp", chosen);
  require_floating("expert_mlp", weights);
  require_same_device("expert_mlp", x, {chosen, weights});
  require(x.rank() == 2 && x.size(0) == chosen.size(0) && weights.shape() == chosen.shape(),
          "expert_mlp: the input {}, choices {} and weights {} do not fit each other", x, chosen, weights);
  require(max_rows >= 0, "expert_mlp: max_rows is {}", max_rows);
  check_experts(experts, x);

  const int64_t count = std::ssize(experts.gate);
  const int64_t pairs = max_rows > 0 ? std::min(max_rows, chosen.numel()) : chosen.numel();
  FeedForward layer{.x = cast(x, experts.gate.front().dtype()),
                    .down = experts.down,
                    .grouping = Grouping::sort("expert_mlp", chosen, count,
                                               {.room = pairs, .alignment = group_alignment(x.device())}),
                    .routing_weights = cast(weights, DType::f32)};
  for (int64_t e = 0; e < count; ++e) layer.up.insert(layer.up.end(), {experts.gate[e], experts.up[e]});
  return layer.record("expert_mlp");
}

}  // namespace quern
