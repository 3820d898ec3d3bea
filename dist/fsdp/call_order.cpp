#include <quern/dist/comm/transport.h>
#include <quern/dist/fsdp/call_order.h>

namespace quern::dist {

CallOrder::CallOrder(Mesh mesh)
    : mesh_(std::move(mesh)),
      stage_(mesh_.members(Mesh::data_axes())),
      subject_(fmt::format(" in sharded model {}", mesh_.world().transport().next_number())) {}

bool CallOrder::agree(Statement statement) const {
  statement.subject += subject_;
  return mesh_.world().agree(statement);
}

void CallOrder::agree_in_stage(Statement statement) const {
  statement.subject += subject_;
  mesh_.world().transport().agree_in_stage(std::move(statement));
}

void CallOrder::watch(nn::ModuleBase& unit) {
  unit.add_hooks({.pre_forward = [this](nn::Call& call) { enter(call); },
                  .post_forward = [this](nn::Call& call) { leave(call); },
                  .pre_backward = [this](nn::Call& call) { enter_backward(call); },
                  .capturable = true,
                  .sees_gradients = false,
                  .outermost = true});
}

void CallOrder::run(const std::function<void()>& work) const {
  has_stages() ? mesh_.world().transport().run_apart(stage_, work) : work();
}

void CallOrder::run_schedule(const std::function<void()>& passes) {
  const Override scheduled(in_schedule_, true);
  run(passes);
}

void CallOrder::enter(nn::Call& call) {
  if (call.phase == Phase::recomputation) return;
  const std::string line = fmt::format("calls {}{}", call.module.label(), call.recorded ? "" : " without gradients");
  require(in_schedule_ || !has_stages(), "a model that is cut into stages can be called only by a dist::Step");
  if (depth_ > 0 || has_stages()) {
    agree_in_stage({line});
  } else {
    announce(fmt::format("{} for microbatch {} of {}", line, call.microbatch.index, call.microbatch.count),
             call.inputs);
    call.state = ++forwards_;
  }
  ++depth_;
}

void CallOrder::leave(const nn::Call& call) {
  if (call.phase == Phase::recomputation || --depth_ > 0 || call.failed) return;
  agree_in_stage({"returns from " + call.module.label()});
}

/// Only an outermost call has a number.
void CallOrder::enter_backward(const nn::Call& call) const {
  if (const auto* forward = std::any_cast<int64_t>(&call.state))
    agree({.call = "runs the backward of " + call.module.label(), .subject = fmt::format(" for forward {}", *forward)});
}

void CallOrder::announce(const std::string& call, const Tensors& inputs) const {
  Statement statement{.call = call, .group = mesh_.index({Axis::replica, Axis::expert_shard})};
  for (const Tensor& x : inputs) statement.details.push_back(fmt::format("gives the model {}", x));
  agree(statement);
}

}  // namespace quern::dist
