#include <quern/dist/fsdp/call_order.h>

namespace quern::dist {

void CallOrder::watch(nn::ModuleBase& unit) {
  unit.add_hooks({.pre_forward = [this](nn::Call& call) { enter(call); },
                  .post_forward = [this](nn::Call& call) { leave(call); },
                  .pre_backward = [this](nn::Call& call) { enter_backward(call); },
                  .post_backward = [this](nn::Call& /*call*/) { --backward_depth_; },
                  .capturable = true,
                  .sees_gradients = false,
                  .outermost = true});
}

CallOrder::Calls CallOrder::collect(const std::function<void()>& passes) {
  const Override scheduled(in_schedule_, true);
  calls_.clear();
  passes();
  return std::move(calls_);
}

void CallOrder::check(const Calls& calls) const {
  mesh_.world().agree({"has queued its calls of the model", calls, mesh_.index({Axis::stage})});
}

void CallOrder::enter(const nn::Call& call) {
  if (call.phase == Phase::recomputation) return;
  if (depth_ == 0 && !in_schedule_) start_by_hand(call);
  calls_.push_back("calls " + call.module.label());
  ++depth_;
}

void CallOrder::leave(const nn::Call& call) {
  if (call.phase != Phase::recomputation && --depth_ == 0 && !in_schedule_ && !call.failed) check(calls_);
}

void CallOrder::enter_backward(const nn::Call& call) {
  if (backward_depth_ == 0 && !in_schedule_)
    announce(fmt::format("runs the backward of {} for microbatch {}", call.module.label(), call.microbatch.index), {});
  ++backward_depth_;
}

void CallOrder::start_by_hand(const nn::Call& call) {
  require(mesh_.size({Axis::stage}) == 1, "a model that is cut into stages can be called only by a dist::Step");
  calls_.clear();
  announce(fmt::format("calls {} for microbatch {} of {}{}", call.module.label(), call.microbatch.index,
                       call.microbatch.count, call.recorded ? "" : " without gradients"),
           call.inputs);
}

void CallOrder::announce(const std::string& call, const Tensors& inputs) const {
  Statement statement{.call = call, .group = mesh_.index({Axis::replica, Axis::expert_shard})};
  for (const Tensor& x : inputs) statement.details.push_back(fmt::format("gives the model {}", x));
  mesh_.world().agree(statement);
}

}  // namespace quern::dist
