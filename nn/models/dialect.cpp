#include <cmath>

#include <quern/nn/models/dialect.h>

namespace quern::nn {

Dialect Dialect::of(const DecoderConfig& config) {
  if (config.family == Family::mixtral) return {.mlp = "block_sparse_moe"};
  if (config.family != Family::gpt2) return {};
  return {.tokens = "transformer.wte",
          .positions = "transformer.wpe",
          .blocks = "transformer.h",
          .final_norm = "transformer.ln_f",
          .attention_norm = "ln_1",
          .attention = "attn",
          .attention_out = "c_proj",
          .mlp_norm = "ln_2",
          .mlp_out = "c_proj."};
}

Norm& add_norm(ModuleBase& owner, const std::string& name, const DecoderConfig& config) {
  if (config.family == Family::gpt2) return owner.add<LayerNorm>(name, config.width, config.norm_eps);
  return owner.add<RmsNorm>(name, config.width, config.norm_eps);
}

LinearSpec input_projection(const DecoderConfig& config, bool bias) {
  return {.bias = bias, .init = Init::normal(config.init_std), .transposed = config.family == Family::gpt2};
}

LinearSpec output_projection(const DecoderConfig& config, bool bias) {
  LinearSpec spec = input_projection(config, bias);
  if (config.family == Family::gpt2) spec.init = Init::normal(config.init_std / std::sqrt(2 * config.layers));
  return spec;
}

Tensor project_and_add(Linear& out, const Tensor& x, const Tensor& residual, double dropout_probability) {
  return dropout_probability > 0 ? dropout(out(x), dropout_probability, residual) : out(x, residual);
}

}  // namespace quern::nn
