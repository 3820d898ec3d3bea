#include <quern/nn/models/dialect.h>
#include <quern/nn/models/kv_cache.h>
#include <quern/nn/models/latent_attention.h>

namespace quern::nn {
namespace {

/// In transformers, rms_norm_eps does not reach the latent vectors' norms.
constexpr double latent_eps = 1e-6;

std::function<Tensor(const Tensor&)> add_queries(ModuleBase& owner, const DecoderConfig& config, int64_t rank) {
  const int64_t width = config.heads * config.head_dim;
  if (rank == 0) {
    auto& project = owner.add<Linear>("q_proj", config.width, width, input_projection(config, false));
    return [&project](const Tensor& x) { return project(x); };
  }
  auto& down = owner.add<Linear>("q_a_proj", config.width, rank, input_projection(config, config.qkv_bias));
  auto& norm = owner.add<RmsNorm>("q_a_layernorm", rank, latent_eps);
  auto& up = owner.add<Linear>("q_b_proj", rank, width, input_projection(config, false));
  return [&down, &norm, &up](const Tensor& x) { return up(norm(down(x))); };
}

}  // namespace

LatentAttention::LatentAttention(const DecoderConfig& config, const LatentConfig& latent,
                                 std::shared_ptr<RotaryTable> rotary)
    : config_(config),
      latent_(latent),
      rotary_(std::move(rotary)),
      queries_(add_queries(*this, config, latent.query_rank)),
      compress_(add<Linear>("kv_a_proj_with_mqa", config.width, latent.key_value_rank + latent.rotated_dim,
                            input_projection(config, config.qkv_bias))),
      norm_(add<RmsNorm>("kv_a_layernorm", latent.key_value_rank, latent_eps)),
      expand_(add<Linear>("kv_b_proj", latent.key_value_rank,
                          config.heads * (config.head_dim - latent.rotated_dim + latent.value_dim),
                          input_projection(config, false))),
      out_(add<Linear>("o_proj", config.heads * latent.value_dim, config.width,
                       output_projection(config, config.attention_out_bias))) {
  declare_capturable();
}

Tensor LatentAttention::forward(const Tensor& x, const Tensor& residual, const Context& context) {
  const Shape by_head{x.size(0), x.size(1), config_.heads, -1};
  const int64_t plain_dim = config_.head_dim - latent_.rotated_dim;
  const Tensors queries = split(reshape(queries_(x), by_head), 3, {plain_dim, latent_.rotated_dim});
  const Tensors compressed = split(compress_(x), 2, {latent_.key_value_rank, latent_.rotated_dim});
  const Tensors expanded = split(reshape(expand_(norm_(compressed[0])), by_head), 3, {plain_dim, latent_.value_dim});

  const Tensor angles = rotary_->angles(x, context);
  const Tensor q = concat({queries[0], rotate(queries[1], angles)}, 3);
  const Tensor k = concat({expanded[0], expand(rotate(unsqueeze(compressed[1], 2), angles), queries[1].shape())}, 3);
  const AttentionOptions options{
      .scale = config_.attention_scale, .dropout = config_.attention_dropout, .positions = context.positions};
  const Tensor y = context.cache != nullptr ? context.cache->attend(path(), q, k, expanded[1], config_.attention_scale)
                                            : attention(q, k, expanded[1], options);
  return out_(reshape(y, x.shape().with(-1, -1)), residual);
}

/// Interleaved pairs are parted into halves and left so: queries and keys are reordered alike, which no score shows.
Tensor LatentAttention::rotate(const Tensor& heads, const Tensor& angles) const {
  const Shape& shape = heads.shape();
  const Tensor halves =
      latent_.interleaved ? reshape(transpose(reshape(heads, shape.with(3, -1).inserted(-1, 2))), shape) : heads;
  return rope(halves, angles, {.query_heads = shape[2]});
}

}  // namespace quern::nn
