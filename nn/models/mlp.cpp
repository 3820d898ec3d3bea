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
      out_(*this, hidden_width, {{Dialect::of(config).mlp_out, config.width}},
           output_projection(config, config.mlp_bias)) {
  declare_capturable();
}

Tensor Mlp::forward(const Tensor& x, const Tensor& residual, const Context& /*context*/) {
  return config_.residual_dropout > 0 ? dropout(transform(x, {}), config_.residual_dropout, residual)
                                      : transform(x, residual);
}

Tensor Mlp::transform(const Tensor& x, const Tensor& residual) const {
  const Parameters& up = in_.weights();
  const Parameter& down = out_.weights().front();
  const bool gated = up.size() > 1;
  if (in_.adapters().parts.empty() && out_.adapters().parts.empty()) {
    if (gated && config_.activation == Activation::silu && !config_.mlp_bias)
      return swiglu_mlp(x, up[0], up[1], down, residual);
    if (!gated && config_.activation == Activation::gelu_tanh && config_.mlp_bias) {
      return gelu_mlp(x, up[0], in_.biases().front(), down, out_.biases().front(), {residual, in_.transposed()});
    }
  }
  const auto hidden = [this, gated](const Tensors& in) {
    return Tensors{(gated ? gate : activate)(config_.activation, in_(in[0]))};
  };
  return out_((current_pass().economy.recompute_hidden ? run_recomputed({x}, hidden) : hidden({x}))[0], residual);
}

}  // namespace quern::nn
