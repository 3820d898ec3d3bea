#include <quern/autograd/experts.h>
#include <quern/nn/moe/experts.h>

namespace quern::nn {

Experts::Experts(int64_t count, int64_t width, int64_t hidden_width, const Init& init, const Names& names) {
  require(count > 0, "Experts: the count cannot be {}", count);
  for (int64_t expert = 0; expert < count; ++expert) {
    const auto add_matrix = [&](const std::string& name, const Shape& shape) {
      return add_parameter(fmt::format("{}.{}.weight", expert, name), shape, init);
    };
    experts_.push_back({add_matrix(names.gate, {hidden_width, width}), add_matrix(names.up, {hidden_width, width}),
                        add_matrix(names.down, {width, hidden_width})});
  }
  active_ = experts_;
  declare_capturable();
}

void Experts::restrict_to(int64_t first, int64_t count) {
  require(first >= 0 && count > 0 && first + count <= this->count(), "{} has no experts [{}, {})", label(), first,
          first + count);
  active_ = std::span(experts_).subspan(first, count);
}

Tensor Experts::forward(const Tensor& x, const Tensor& chosen, const Tensor& weights) {
  ExpertWeights matrices;
  for (const Parameters& expert : active_) {
    matrices.gate.push_back(expert[0]);
    matrices.up.push_back(expert[1]);
    matrices.down.push_back(expert[2]);
  }
  return expert_mlp(x, chosen, weights, matrices, current_pass().economy.expert_rows);
}

}  // namespace quern::nn
