#include <quern/autograd/function.h>
#include <quern/autograd/ops/checks.h>
#include <quern/core/raw.h>
#include <quern/dist/collectives.h>
#include <quern/dist/comm/transport.h>

namespace quern::dist {
namespace {

/// A collective that all ranks have reached. Its number keeps its backward from meeting that of another like it.
class Collective {
 public:
  Collective(const World& world, const char* op, const Tensor& x)
      : world_(world), call_(fmt::format("{} of {} {}", op, x, current_place())) {
    world.agree({"calls " + call_});
    number_ = world.transport().next_number();
  }

  Communicator& group() const { return world_.transport().everyone(); }
  Communicator& group_for_backward() const {
    world_.agree({.call = "runs the backward of " + call_, .subject = fmt::format(", number {}", number_)});
    return group();
  }

 private:
  World world_;
  std::string call_;
  int64_t number_ = 0;
};

/// A contiguous copy that a communicator can sum.
Tensor summand(const Tensor& x) { return x.dtype() == DType::bf16 ? raw::cast(x, DType::f32) : raw::clone(x); }

Tensor summed(Communicator& group, const Tensor& x) {
  const Tensor total = summand(x);
  group.all_reduce(total);
  return raw::cast(total, x.dtype());
}

}  // namespace

Tensor all_reduce(const World& world, const Tensor& x) {
  const Collective call(world, "all_reduce", x);
  require_present("all_reduce", x);
  return record("all_reduce", {x}, summed(call.group(), x),
                [call](const Tensor& dy, Slots dx) { dx[0]->add(summed(call.group_for_backward(), dy)); });
}

Tensor all_gather(const World& world, const Tensor& x) {
  const Collective call(world, "all_gather", x);
  require_dimension("all_gather", x, 0);
  const Tensor whole = Tensor::empty(x.shape().with(0, world.size() * x.size(0)), x.dtype(), x.device());
  call.group().all_gather(raw::contiguous(x), whole);
  return record("all_gather", {x}, whole, [call, shape = x.shape()](const Tensor& dy, Slots dx) {
    const Tensor own = Tensor::empty(shape, DType::f32, dy.device());
    call.group_for_backward().reduce_scatter(summand(dy), own);
    dx[0]->add(own);
  });
}

}  // namespace quern::dist
