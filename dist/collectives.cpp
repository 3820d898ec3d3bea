#include <quern/autograd/function.h>
#include <quern/autograd/ops/checks.h>
#include <quern/core/raw.h>
#include <quern/dist/collectives.h>
#include <quern/dist/comm/transport.h>

namespace quern::dist {
namespace {

std::string describe(const char* op, const Tensor& x) { return fmt::format("{} of {} {}", op, x, current_place()); }

Communicator& agreed_on(const World& world, const std::string& call) {
  world.agree({call});
  return world.transport().everyone();
}

/// A contiguous copy that a communicator can sum.
Tensor summand(const Tensor& x) { return x.dtype() == DType::bf16 ? raw::cast(x, DType::f32) : raw::clone(x); }

Tensor summed(Communicator& group, const Tensor& x) {
  const Tensor total = summand(x);
  group.all_reduce(total);
  return raw::cast(total, x.dtype());
}

}  // namespace

Tensor all_reduce(const World& world, const Tensor& x) {
  const std::string call = describe("all_reduce", x);
  Communicator& group = agreed_on(world, "calls " + call);
  require_present("all_reduce", x);
  return record("all_reduce", {x}, summed(group, x), [world, call](const Tensor& dy, Slots dx) {
    dx[0]->add(summed(agreed_on(world, "runs the backward of " + call), dy));
  });
}

Tensor all_gather(const World& world, const Tensor& x) {
  const std::string call = describe("all_gather", x);
  Communicator& group = agreed_on(world, "calls " + call);
  require_dimension("all_gather", x, 0);
  const Tensor whole = Tensor::empty(x.shape().with(0, world.size() * x.size(0)), x.dtype(), x.device());
  group.all_gather(raw::contiguous(x), whole);
  return record("all_gather", {x}, whole, [world, call, shape = x.shape()](const Tensor& dy, Slots dx) {
    const Tensor own = Tensor::empty(shape, DType::f32, dy.device());
    agreed_on(world, "runs the backward of " + call).reduce_scatter(summand(dy), own);
    dx[0]->add(own);
  });
}

}  // namespace quern::dist
