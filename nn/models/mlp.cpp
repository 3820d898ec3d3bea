#include <quern/nn/models/dialect.h>
#include <quern/nn/models/mlp.h>

namespace quern::nn {
namespace {

std::vector<JointLinear::Part> input_parts(const DecoderConfig& config, int64_t width) {
  if (config.family == Family::gpt2) return {{"c_fc.", width}};
  return {{"gate_proj.", width}, {"up_proj.", width}};
}

Tensor activate(Activation activation, const Tensor& x) {
  if (activation == Activation::silu) return silu(x);
  if (activation == Activation::relu) return relu(x);
  return activation == Activation::gelu ? gelu(x) : gelu_tanh(x);
}

Tensor gate(Activation activation, const Tensor& x) {
  if (activation == Activation::silu) return swiglu(x);
  const Tensors halves = split(x, -1, {x.size(-1) / 2, x.size(-1) / 2});
  return activate(activation, halves[0]) * halves[1];
}

}  // namespace

Mlp::Mlp(const DecoderConfig& config, int64_t hidden_width)
    : config_(config),
      in_(*this, config.width, input_parts(config, hidden_width), input_projection(config, config.mlp_bias)),
      out_(add<Linear>(Dialect::of(config).mlp_out, hidden_width, config.width,
                       output_projection(config, config.mlp_bias))) {
  declare_capturable();
}

Tensor Mlp::forward(const Tensor& x, const Tensor& residual, const Context& /*context*/) {
  const Tensor hidden =
      in_.weights().size() > 1 ? gate(config_.activation, in_(x)) : activate(config_.activation, in_(x));
  return project_and_add(out_, hidden, residual, config_.residual_dropout);
}

}  // namespace quern::nn
