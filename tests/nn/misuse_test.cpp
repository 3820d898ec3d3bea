#include <cmath>

#include <quern/core/raw.h>
#include <quern/nn/layers.h>
#include <quern/nn/moe/experts.h>
#include <quern/nn/optimizer.h>

#include "misuse.h"

namespace quern::testing {
namespace {

class Net final : public nn::Module {
 public:
  nn::Embedding& tokens = add<nn::Embedding>("tokens", 5, 4);
  nn::RmsNorm& norm = add<nn::RmsNorm>("norm", 4);
  nn::Linear& head = add<nn::Linear>("head", 4, 3);

 private:
  Tensor forward(const Tensor& ids) override { return sum(head(norm(tokens(ids)))); }
};

TEST(Misuse, OfAModuleNamesItOrItsParameter) {
  Net bare;
  Net ready;
  nn::initialize(ready);
  const auto declare_twice = [] {
    nn::Linear layer(2, 2);
    layer.add_parameter("bias", {2}, {});
    nn::initialize(layer);
  };
  const auto update_in_mid_pass = [&] {
    const Tensor loss = ready(arange(2));
    nn::Sgd optimizer(ready.parameters());
    optimizer.zero_grad();
    optimizer.step();
    backward(loss);
  };
  const auto write_to_a_rounded_copy = [] {
    Net rounded;
    nn::initialize(rounded, {.dtype = DType::bf16});
    raw::fill(rounded.head.weight(), 0);
  };
  const auto update_twice = [&] {
    backward(ready(arange(2)));
    nn::Sgd(ready.parameters()).step();
    nn::Sgd({ready.head.weight()}).step();
  };
  static_assert(!std::is_assignable_v<decltype(bare.head.weight()), nn::Parameter>);
  expect_refused({
      {"tokens.weight has no memory yet", [&] { bare(arange(2)); }},
      {"tokens.weight has no memory yet", [&] { const nn::AdamW optimizer(bare.parameters()); }},
      {"head is not a root", [&] { nn::initialize(bare.head); }},
      {"a name of its own, not \"head\"", [&] { bare.add<Net>("head"); }},
      {"parameter w cannot have shape [2, 0]", [&] { bare.add_parameter("w", {2, 0}, {}); }},
      {"parameter weight of shape [5, 4] has no row 5", [] { const nn::Embedding padded(5, 4, {.zero_row = 5}); }},
      {"has no experts [1, 3)", [] { nn::Experts(2, 4, 4).restrict_to(1, 2); }},
      {"w cannot be tied to an absent", [&] { bare.tie("w", {}); }},
      {"two parameters are named bias", declare_twice},
      {"head.weight exists already, and cannot be tied", [&] { bare.head.tie("weight", bare.tokens.weight()); }},
      {"head.extra comes too late", [&] { ready.head.add<nn::Linear>("extra", 2, 2); }},
      {"a parameter has full_gradient()", [&] { gradient(ready.head.weight()); }},
      {"a write to parameter head.weight would reach only a passing copy", write_to_a_rounded_copy},
      {"another one has used and cleared the gradient of head.weight", update_twice},
      {"already has memory", [&] { nn::initialize(ready); }},
      {"freeze it before initializing", [&] { nn::freeze(ready, "*"); }},
      {"tokens.weight has shape [5, 4], and cannot take i32[2]", [&] { ready.tokens.weight().assign(arange(2)); }},
      {"needs i32 indices, not f32[2] (in module tokens)", [&] { ready(Tensor::zeros({2})); }},
      {"f32[5] does not fit the weight f32[4] (in module norm)", [&] { ready.norm(Tensor::zeros({5})); }},
      {"linear: f32[3, 4] was overwritten after the forward pass saved it (in module head)", update_in_mid_pass},
  });
  nn::initialize(bare);
  EXPECT_TRUE(std::isfinite(bare(arange(2)).item()));
}

TEST(Misuse, OfAParametersCopyInALossIsNoSilentZero) {
  Net net;
  nn::initialize(net);
  const nn::Parameter weight = net.tokens.weight();
  EXPECT_TRUE(fails_with("backward reached full() of tokens.weight",
                         [&] { backward(net(arange(2)) + sum(weight.full() * weight.full())); }));

  nn::Sgd(net.parameters()).zero_grad();
  backward(sum(weight.value() * detach(weight.full())));
  EXPECT_EQ(weight.full_gradient().values(), weight.full().values());
}

TEST(Misuse, IsNotSeenInAMetricThatNeverReachesTheLoss) {
  Net net;
  nn::initialize(net);
  Tensor total = Tensor::zeros({});
  net.norm.add_hooks({.post_forward = [&](nn::Call& call) {
    total = total + sum(abs(call.outputs[0])) / sum(net.norm.parameters()[0].full());
  }});
  for (int pass = 0; pass < 2; ++pass) backward(net(arange(2)));
  EXPECT_GT(total.item(), 0);
}

TEST(Misuse, OfAnAuxiliaryLossThatARecomputationDoesNotRepeatIsNoWrongGradient) {
  const Override deterministic(settings().deterministic, true);
  const auto with = [](double first, double second) {
    return [=] {
      Net net;
      net.set_recompute(true);
      nn::initialize(net);
      net.norm.add_hooks({.post_forward = [&](nn::Call& call) {
        const double weight = call.phase == Phase::recomputation ? second : first;
        if (weight > 0) add_auxiliary_loss(weight * sum(abs(call.outputs[0])));
      }});
      backward(net(arange(2)));
      synchronize();
    };
  };
  expect_refused({
      {"f32[] of norm differs by 50%", with(1, 2)},
      {"the first run added an auxiliary loss that the second did not", with(1, 0)},
      {"a recomputation adds more losses than its first run did (in module norm)", with(0, 1)},
  });
}

TEST(Misuse, OfAHookNamesItsModule) {
  const auto with = [](const nn::Hooks& hooks) {
    return [hooks] {
      Net net;
      nn::initialize(net);
      net.norm.add_hooks(hooks);
      backward(net(arange(2)));
    };
  };
  const auto shrink_input = [](nn::Call& call) { call.inputs[0] = Tensor::zeros({2, 3}); };
  const auto shrink_output = [](nn::Call& call) { call.outputs[0] = Tensor::zeros({2, 3}); };
  const auto look = [](nn::Call& call) { call.outputs[0].values(); };
  expect_refused({
      {"f32[2, 3] does not fit the weight f32[4] (in module norm)", with({.pre_forward = shrink_input})},
      {"f32[2, 3] does not fit the weight f32[3, 4] (in module head)", with({.post_forward = shrink_output})},
      {"a hook: f32[2, 3] is no gradient for f32[2, 4] (in module norm)", with({.pre_backward = shrink_output})},
      {"a hook: f32[2, 3] is no gradient for f32[2, 4] (in module norm)", with({.post_backward = shrink_input})},
      {"a hook on norm replaced an input after forward", with({.post_forward = shrink_input})},
      {"a hook on norm changed the number", with({.post_forward = [](nn::Call& call) { call.outputs.clear(); }})},
      {"a hook asked for tensor 0 of 0", with({.pre_forward = look})},
      {"a hook asked for tensor 0 of 0", with({.post_backward = look})},
      // A hook that expects no failure must not hide one.
      {"rms_norm: the input f32[2, 3]", with({.pre_forward = shrink_input, .post_forward = look})},
  });
}

}  // namespace
}  // namespace quern::testing
