#include <algorithm>
#include <limits>

#include <quern/autograd/experts.h>
#include <quern/core/raw.h>
#include <quern/nn/moe/balancer.h>
#include <quern/nn/moe/router.h>

namespace quern::nn {

Balancer::Balancer(ModuleBase& model) : model_(model, "the model of a Balancer"), store_(model.store()) {
  require(store_ != nullptr,
          "Balancer: the model has no memory yet; pass it to dist::fully_shard or nn::initialize first");
  std::vector<float> experts;
  for (ModuleBase* module : model.modules()) {
    if (auto* router = dynamic_cast<Router*>(module)) {
      routers_.push_back(router);
      experts.push_back(static_cast<float>(router->experts()));
    }
  }
  if (empty()) return;

  const Device device = routers_.front()->weight().value().device();
  experts_ = Tensor::from(experts, {std::ssize(routers_), 1}, device);
  counts_ = Tensor::zeros({std::ssize(routers_), static_cast<int64_t>(std::ranges::max(experts))}, DType::i32, device);
  for (int64_t i = 0; i < std::ssize(routers_); ++i) {
    const auto count = [total = row_of(counts_, i)](Call& call) {
      if (call.failed || call.phase != Phase::training) return;
      raw::add_to(total, count_ids(raw::reshape(call.outputs.front(), {1, -1}), total.size(1)));
    };
    hooks_.push_back(routers_[i]->add_hooks({.post_forward = count, .capturable = true, .outermost = true}));
  }
}

Balancer::~Balancer() { std::ranges::for_each(hooks_, &HookHandle::remove); }

Tensor Balancer::row_of(const Tensor& table, int64_t router) const {
  return raw::slice(raw::slice(table, 0, router, router + 1), 1, 0, routers_[router]->experts());
}

void Balancer::forget() const {
  if (counts_) raw::fill(counts_, 0);
}

Tensor Balancer::finish_step(const Tensor& applied) {
  model_.require_alive();
  require(!empty(), "Balancer: the model has no router");
  store_->announce("finishes a step of a Balancer", {});
  store_->sum_over_processes(counts_);
  const Tensor counts = cast(counts_, DType::f32);
  forget();

  // Both are E times their value for one expert, which keeps them whole numbers, so that clamping gives a sign.
  const Tensor loads = counts * experts_;
  const Tensor even = sum(counts, 1, true);
  const Tensor directions = where(applied, clamp(even - loads, -1, 1), Tensor::zeros({}, DType::f32, counts.device()));
  for (int64_t i = 0; i < std::ssize(routers_); ++i) {
    const Router& router = *routers_[i];
    if (router.options().bias_update_rate == 0 || router.weight().frozen() || router.bias().frozen()) continue;
    raw::add_to(router.bias(), reshape(row_of(directions, i), {-1}) * router.options().bias_update_rate);
  }
  return max(reshape(loads / clamp(even, 1, std::numeric_limits<float>::max()), {-1}), 0);
}

}  // namespace quern::nn
