#include <quern/nn/models/attention.h>
#include <quern/nn/models/dialect.h>
#include <quern/nn/models/kv_cache.h>

namespace quern::nn {
namespace {

std::vector<JointLinear::Part> qkv_parts(const DecoderConfig& config) {
  const int64_t queries = config.heads * config.head_dim;
  const int64_t keys = config.key_heads * config.head_dim;
  if (config.family == Family::gpt2) return {{"c_attn.", queries + 2 * keys}};
  return {{"q_proj.", queries}, {"k_proj.", keys}, {"v_proj.", keys}};
}

}  // namespace

SelfAttention::SelfAttention(const DecoderConfig& config, std::shared_ptr<RotaryTable> rotary)
    : config_(config),
      rotary_(std::move(rotary)),
      qkv_(*this, config.width, qkv_parts(config), input_projection(config, config.qkv_bias)),
      out_(add<Linear>(Dialect::of(config).attention_out, config.heads * config.head_dim, config.width,
                       output_projection(config, config.attention_out_bias))) {
  if (config.family == Family::qwen3 || config.family == Family::qwen3_moe) {
    query_norm_ = add_parameter("q_norm.weight", {config.head_dim}, Init::constant(1));
    key_norm_ = add_parameter("k_norm.weight", {config.head_dim}, Init::constant(1));
  }
  declare_capturable();
}

Tensor SelfAttention::forward(const Tensor& x, const Tensor& residual, const Context& context) {
  Tensor qkv = reshape(qkv_(x), {x.size(0), x.size(1), -1, config_.head_dim});
  if (rotary_) {
    qkv = rope(qkv, rotary_->angles(x, context),
               {config_.heads, config_.key_heads, query_norm_, key_norm_, config_.norm_eps});
  }
  const Tensor y = attend(qkv, context);
  return project_and_add(out_, reshape(y, x.shape().with(-1, -1)), residual, config_.residual_dropout);
}

Tensor SelfAttention::attend(const Tensor& qkv, const Context& context) const {
  if (context.cache != nullptr) {
    const Tensors parts = split(qkv, 2, {config_.heads, config_.key_heads, config_.key_heads});
    return context.cache->attend(path(), parts[0], parts[1], parts[2], config_.attention_scale);
  }
  return packed_attention(
      qkv, config_.key_heads,
      {.scale = config_.attention_scale, .dropout = config_.attention_dropout, .positions = context.positions});
}

}  // namespace quern::nn
