#include <quern/nn/models/mixture.h>

namespace quern::nn {
namespace {

RouterOptions router_options(const DecoderConfig& config) {
  const auto layers = static_cast<double>(config.sparse_layers.size());
  return {.k = config.routing.k,
          .scoring = config.family == Family::deepseek_v3 ? Scoring::sigmoid : Scoring::softmax,
          .normalize = config.routing.normalize,
          .scale = config.routing.scale,
          .groups = config.routing.groups,
          .kept_groups = config.routing.kept_groups,
          .balance_loss_coef = config.balancing == Balancing::aux ? config.aux_loss_coef / layers : 0,
          .z_loss_coef = config.z_loss_coef / layers,
          .bias = config.family == Family::deepseek_v3 || config.balancing == Balancing::bias,
          .bias_update_rate = config.balancing == Balancing::bias ? config.bias_update_rate : 0,
          .init = Init::normal(config.init_std)};
}

Experts::Names expert_names(Family family) {
  return family == Family::mixtral ? Experts::Names{.gate = "w1", .up = "w3", .down = "w2"} : Experts::Names();
}

}  // namespace

Mixture::Mixture(const DecoderConfig& config)
    : router_(add<Router>("gate", config.experts, config.width, router_options(config))),
      experts_(add<Experts>("experts", config.experts, config.width, config.expert_width, Init::normal(config.init_std),
                            expert_names(config.family))) {
  if (config.shared_experts > 0)
    shared_ = &add<Mlp>("shared_experts", config, config.shared_experts * config.expert_width);
  declare_capturable();
}

Tensor Mixture::forward(const Tensor& x, const Tensor& residual, const Context& context) {
  const auto [chosen, weights] = router_(x, context.positions);
  const Tensor rest = shared_ != nullptr ? (*shared_)(x, residual, context) : residual;
  const Tensor routed = reshape(experts_(reshape(x, {-1, x.size(-1)}), chosen, weights), x.shape());
  return rest ? routed + rest : routed;
}

}  // namespace quern::nn
