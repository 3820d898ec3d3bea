#include <algorithm>
#include <cmath>
#include <ranges>

#include <quern/nn/layers.h>

namespace quern::nn {

JointLinear::JointLinear(ModuleBase& owner, int64_t in, const std::vector<Part>& parts, const LinearSpec& spec)
    : owner_(owner), in_(in), parts_(parts), transposed_(spec.transposed) {
  const Init init = spec.init.value_or(Init::uniform(1 / std::sqrt(static_cast<double>(in))));
  for (const auto& [prefix, out] : parts) {
    weights_.push_back(owner.add_parameter(prefix + "weight", transposed_ ? Shape{in, out} : Shape{out, in}, init));
    if (spec.bias) biases_.push_back(owner.add_parameter(prefix + "bias", {out}, Init::constant(0)));
  }
  owner.products_.push_back(self_);
}

std::vector<JointLinear*> JointLinear::all_in(ModuleBase& model) {
  std::vector<JointLinear*> all;
  for (const ModuleBase* module : model.modules()) {
    for (const auto& product : module->products_) {
      if (const auto alive = product.lock()) all.push_back(alive.get());
    }
  }
  return all;
}

Tensor JointLinear::operator()(const Tensor& x, const Tensor& residual) const {
  const bool adapted = !adapters_.parts.empty();
  if (adapted && residual) {
    // The adapters add to the result in place, so the residual must not widen it.
    const int64_t width = std::ranges::fold_left(parts_ | std::views::transform(&Part::out), 0L, std::plus());
    if (residual.shape() != x.shape().with(-1, width) || residual.dtype() != weights_.front().value().dtype())
      return (*this)(x) + residual;
  }
  const Tensor y = joint_linear(x, Tensors(weights_.begin(), weights_.end()), Tensors(biases_.begin(), biases_.end()),
                                {residual, transposed_});
  return adapted ? adapters_.add_to(y, x) : y;
}

Linear::Linear(int64_t in, int64_t out, const LinearSpec& spec) : product_(*this, in, {{"", out}}, spec) {
  declare_capturable();
}

Embedding::Embedding(int64_t count, int64_t width, const Init& init)
    : weight_(add_parameter("weight", {count, width}, init)), padding_(init.zero_row) {
  declare_capturable();
}

Tensor Embedding::forward(const Tensor& ids) {
  Tensor rows = take_rows(weight_, ids);
  if (padding_ < 0 || !will_record({rows})) return rows;
  const Tensor is_not_padding = unsqueeze(cast(ids, DType::f32) - static_cast<double>(padding_), -1);
  return where(is_not_padding, rows, detach(rows));
}

RmsNorm::RmsNorm(int64_t width, double eps) : weight_(add_parameter("weight", {width}, Init::constant(1))), eps_(eps) {
  declare_capturable();
}

LayerNorm::LayerNorm(int64_t width, double eps)
    : weight_(add_parameter("weight", {width}, Init::constant(1))),
      bias_(add_parameter("bias", {width}, Init::constant(0))),
      eps_(eps) {
  declare_capturable();
}

LanguageHead::LanguageHead(int64_t vocabulary, int64_t width, const Init& init)
    : weight_(add_parameter("weight", {vocabulary, width}, init)) {
  declare_capturable();
}

LanguageHead::LanguageHead(const Embedding& tied_to) : weight_(tie("weight", tied_to.weight())) {
  declare_capturable();
}

Tensor LanguageHead::forward(const Tensor& x, const Tensor& targets) {
  return targets ? linear_cross_entropy(x, weight_, targets) : linear(x, weight_);
}

}  // namespace quern::nn
