#include <future>

#include <quern/autograd/experts.h>
#include <quern/autograd/fused.h>
#include <quern/autograd/gradcheck.h>
#include <quern/autograd/random.h>
#include <quern/autograd/recompute.h>
#include <quern/autograd/tape.h>
#include <quern/core/graph.h>
#include <quern/core/kernel.h>
#include <quern/core/raw.h>
#include <quern/core/runtime/counting.h>

#include "misuse.h"
#include "numerics.h"

namespace quern::testing {
namespace {

TEST(Misuse, OfAGeneralOpNamesItAndTheShapes) {
  const Tensor x = ones({2, 3});
  const Tensor ids = arange(3);
  expect_refused({
      {"+: shapes [2, 3] and [2]", [&] { x + ones({2}); }},
      {"* needs a floating-point tensor, not i32[3]", [&] { x* ids; }},
      {"exp needs a floating-point", [&] { exp(ids); }},
      {"softmax needs a floating-point", [] { softmax(Tensor()); }},
      {"clamp: the low bound 2", [&] { clamp(x, 2, 1); }},
      {"maximum: shapes [2, 3] and [2]", [&] { maximum(x, ones({2})); }},
      {"where: shapes [2] and [2, 3]", [&] { where(arange(2), x, x); }},
      {"where needs a tensor", [&] { where({}, x, x); }},
      {"cast: an absent tensor", [] { cast({}, DType::f32); }},
      {"cast: f32[2, 3] cannot become e4m3", [&] { cast(x, DType::e4m3); }},
      {"sum: f32[2, 3] has no dimension 2", [&] { sum(x, 2); }},
      {"mean: f32[2, 3] has no dimension 2", [&] { mean(x, 2); }},
      {"softmax: f32[2, 3] has no dimension -3", [&] { softmax(x, -3); }},
      {"sum_to: [4, 2, 3]", [&] { sum_to(x, {4, 2, 3}); }},
      {"min: dimension 1 of f32[2, 0] is empty", [] { min(ones({2, 0}), 1); }},
      {"matmul: f32[2, 3] and f32[2, 3]", [&] { matmul(x, x); }},
      {"matmul: shapes [2] and [3]", [] { matmul(ones({2, 1, 1}), ones({3, 1, 1})); }},
      {"reshape: f32[2, 3] cannot take shape [4, -1]", [&] { reshape(x, {4, -1}); }},
      {"reshape needs a tensor", [] { reshape({}, {1}); }},
      {"squeeze: dimension 0", [&] { squeeze(x, 0); }},
      {"unsqueeze: f32[2, 3] cannot get a new dimension at 3", [&] { unsqueeze(x, 3); }},
      {"transpose: i32[3] has no dimension -2", [&] { transpose(ids); }},
      {"permute: [0, 0]", [&] { permute(x, {0, 0}); }},
      {"expand: f32[2, 3] does not broadcast to [1, 3]", [&] { expand(x, {1, 3}); }},
      {"slice: [1, 4)", [&] { slice(x, 1, 1, 4); }},
      {"slice: an absent tensor", [] { slice({}, 0, 0, 1); }},
      {"split: the sizes add up to 2", [&] { split(x, 1, {1, 1}); }},
      {"concat: f32[2, 3] and f32[3, 2]", [&] { concat({x, transpose(x)}); }},
      {"stack: f32[2, 3] and f32[3, 2]", [&] { stack({x, transpose(x)}); }},
      {"stack: there is nothing to join", [] { stack({}); }},
      {"take_rows needs i32 indices", [&] { take_rows(x, x); }},
      {"gather: f32[2, 3] and the index i32[3]", [&] { gather(x, 1, ids); }},
  });
}

TEST(Misuse, OfDevicesNamesTheOpAndBothTensors) {
  if (default_device() == Device::cpu) runtime::use_counting_gpu();
  const auto on = [](Device device) {
    return [=](const Shape& shape, DType dtype = DType::f32) { return Tensor::zeros(shape, dtype, device); };
  };
  const auto host = on(Device::cpu);
  const auto gpu = on(Device::cuda);
  const Tensor x = host({4, 4});
  const Tensor stray = gpu({4, 4});
  const Tensor row = gpu({4});
  const Tensor ids = gpu({4}, DType::i32);
  const Tensor choices = host({4, 4}, DType::i32);
  const Tensor heads = host({1, 4, 1, 4});
  const std::vector<std::pair<std::string, std::function<void()>>> cases{
      {"+", [&] { x + stray; }},
      {"matmul", [&] { matmul(x, stray); }},
      {"where", [&] { where(stray, x, x); }},
      {"concat", [&] { concat({x, stray}); }},
      {"stack", [&] { stack({x, stray}); }},
      {"take_rows", [&] { take_rows(x, ids); }},
      {"gather", [&] { gather(x, 1, gpu({4, 1}, DType::i32)); }},
      {"linear", [&] { linear(x, stray); }},
      {"linear", [&] { linear(x, x, row); }},
      {"linear", [&] { linear(x, x, {}, {stray}); }},
      {"rms_norm", [&] { rms_norm(x, row, 0); }},
      {"layer_norm", [&] { layer_norm(x, host({4}), row, 0); }},
      {"swiglu_mlp", [&] { swiglu_mlp(x, x, stray, x); }},
      {"gelu_mlp", [&] { gelu_mlp(x, x, {}, stray, {}); }},
      {"dropout", [&] { dropout(x, 0.5, stray); }},
      {"rope", [&] { rope(heads, stray, {.query_heads = 1}); }},
      {"attention", [&] { attention(heads, heads, gpu(heads.shape())); }},
      {"attention", [&] { attention(heads, heads, heads, {.positions = gpu({1, 4}, DType::i32)}); }},
      {"cross_entropy", [&] { cross_entropy(x, ids); }},
      {"linear_cross_entropy", [&] { linear_cross_entropy(x, stray, host({4}, DType::i32)); }},
      {"router_logits", [&] { router_logits(x, stray); }},
      {"expert_mlp", [&] { expert_mlp(x, choices, stray, {{x}, {x}, {x}}); }},
      {"expert_mlp", [&] { expert_mlp(x, choices, x, {{x}, {x}, {stray}}); }},
      {"spread", [&] { spread(x, route_to_ranks(gpu({4, 1}, DType::i32), 1, 1, 4)); }},
  };
  for (const auto& [op, commit] : cases) {
    const Tensor& first = op == "rope" || op == "attention" ? heads : x;
    EXPECT_TRUE(fails_with(fmt::format("{}: {} is on cpu, but", op, first), commit));
  }
  EXPECT_TRUE(fails_with("the gradient f32[4, 4] is on cuda", [&] { backward({exp(variable(x))}, {stray}); }));
}

TEST(Misuse, OfAFusedOpNamesItAndTheShapes) {
  const Tensor x = ones({2, 3});
  const Tensor heads = ones({1, 5, 3, 4});
  const Tensor two_heads = ones({1, 5, 2, 4});
  expect_refused({
      {"does not fit the weight f32[3, 2]", [&] { linear(x, transpose(x)); }},
      {"the bias f32[3]", [&] { linear(x, x, ones({3})); }},
      {"linear needs a floating-point tensor, not i32[2]", [&] { linear(x, x, arange(2)); }},
      {"rms_norm: eps", [&] { rms_norm(x, ones({3}), -1); }},
      {"swiglu: f32[] has no dimension", [&] { swiglu(ones({})); }},
      {"2 weights and 1 biases", [&] { joint_linear(x, {x, x}, {ones({2})}); }},
      {"rms_norm: the input", [&] { rms_norm(x, ones({2}), 1e-5); }},
      {"layer_norm: the bias bf16[3]", [&] { layer_norm(x, ones({3}), ones({3}, DType::bf16), 1e-5); }},
      {"is wider than", [&] { rms_norm(ones({40000}), ones({40000}), 1e-5); }},
      {"swiglu: the last dimension", [&] { swiglu(x); }},
      {"the probability 1", [&] { dropout(x, 1); }},
      {"even head_dim", [&] { rope(ones({1, 2, 1, 3}), x, {.query_heads = 1}); }},
      {"3 query and 1 key heads", [&] { rope(heads, ones({5, 4}), {.query_heads = 3, .key_heads = 1}); }},
      {"rope: the table", [&] { rope(heads, ones({4, 4}), {.query_heads = 1}); }},
      {"rope: the norm weight", [&] { rope(heads, ones({5, 4}), {.query_heads = 1, .query_norm = ones({4})}); }},
      {"key heads that divide", [&] { attention(heads, two_heads, two_heads); }},
      {"v bf16", [&] { composed_attention(heads, heads, cast(heads, DType::bf16)); }},
      {"with 2 key heads", [&] { packed_attention(heads, 2); }},
      {"a row for each of the targets", [&] { cross_entropy(x, arange(3)); }},
      {"cross_entropy needs i32", [&] { cross_entropy(x, ones({2})); }},
      {"does not fit the weight", [&] { linear_cross_entropy(x, transpose(x), arange(2)); }},
      {"chunks of -1", [&] { linear_cross_entropy(x, x, arange(2), -1); }},
  });
}

TEST(Misuse, OfAnIndexIsAnErrorAtTheNextRead) {
  const Tensor x = ones({2, 3});
  expect_refused({
      {"take_rows: index 2 is out of range for size 2", [&] { take_rows(x, arange(3)).values(); }},
      {"gather: index -1 is out of range", [&] { gather(x, 1, Tensor::from_ints({0, -1}, {2, 1})).values(); }},
      {"cross_entropy: index 3 is out of range", [&] { cross_entropy(x, Tensor::from_ints({0, 3}, {2})).values(); }},
      {"7 is out of range", [&] { linear_cross_entropy(x, x, Tensor::from_ints({7, 0}, {2})).values(); }},
  });
}

TEST(Misuse, OfTheTapeSaysWhatIsWrongAndLeavesItUsable) {
  const Tensor x = variable(ones({2}));
  const Tensor spent = x * 2;
  backward(sum(spent));
  expect_refused({
      {"must be one value, not f32[2]", [&] { backward(x * 2); }},
      {"must be one value, not an absent tensor", [] { backward(Tensor()); }},
      {"depends on no variable", [&] { backward(sum(detach(x))); }},
      {"already passed through", [&] { backward(sum(spent)); }},
      {"0 gradients for 1 outputs", [&] { backward({x}, {}); }},
      {"backward of the loss: f32[3] is no gradient for f32[2]", [&] { backward({x}, {ones({3})}); }},
      {"was not made by `variable`", [&] { gradient(x * 2); }},
      {"variable needs a floating-point tensor, not i32[2]", [] { variable(arange(2)); }},
      {"only inside a module call", [&] { add_auxiliary_loss(sum(x)); }},
      {"no microbatch 2 of 2", [] { const MicrobatchScope scope(2, 2); }},
      {"every replay would repeat", [] { const Graph graph(default_device(), [] { randn({2}); }); }},
  });
  backward(sum(x));
  EXPECT_EQ(gradient(x).values(), (std::vector<float>{3, 3}));
}

TEST(Misuse, OfACustomFunctionNamesIt) {
  const Tensor x = variable(ones({2}));
  const auto with = [&](const Backward& back) {
    return [&x, back] { backward(sum(record("mine", {x, ones({2})}, detach(x), back))); };
  };
  const auto same = [](const Tensors& in) { return in[0] * 1; };
  expect_refused({
      {"backward of mine: f32[] is no gradient for f32[2]", with([](auto& dy, Slots dx) { dx[0]->add(sum(dy)); })},
      {"backward of mine: i32[2] is no gradient", with([](auto&, Slots dx) { dx[0]->add(arange(2)); })},
      {"backward of mine: input 1 wants no gradient", with([](auto& dy, Slots dx) { dx[1]->add(dy); })},
      {"backward of mine: there is no dx[2]", with([](auto& dy, Slots dx) { dx[2]->add(dy); })},
      {"backward of mine: input 0 wants a gradient and got none", with([](auto&, Slots) {})},
      {"backward of mine: *: shapes [2] and [3]", with([](auto& dy, Slots) { dy* ones({3}); })},
      {"backward of mine: backward cannot start inside", with([&](auto&, Slots) { backward(sum(x)); })},
      {"mine: its output f32[2] is on the tape already",
       [&] { record("mine", {ones({2})}, x * 2, [](const Tensor&, Slots) {}); }},
      {"check_gradients: the function gives f32[2]",
       [] { check_gradients([](auto& in) { return detach(in[0]); }, {ones({2})}); }},
      {"max_elements, 0, must be above 0", [&] { check_gradients(same, {x}, {.max_elements = 0}); }},
  });
}

TEST(Misuse, OfATensorThatLeftARecomputedRegionOnTheSideIsNoSilentZero) {
  const Tensor x = variable(ones({2}));
  Tensor side;
  const auto region = [&](const Tensors& in) {
    side = sin(in[0]);
    return Tensors{in[0] * 2};
  };
  const Tensor y = recompute(region, {x})[0];
  EXPECT_TRUE(fails_with("left a recomputed module or region", [&] { backward(sum(y) + sum(side * 3)); }));

  clear_gradient(x);
  const Tensor again = recompute(region, {x})[0];
  backward(sum(again) + sum(detach(side)));
  EXPECT_EQ(gradient(x).values(), (std::vector<float>{2, 2}));
}

TEST(Misuse, OfAnInputWithNoGradientIsSeenOnlyIfTheRecomputedRegionPassesOneToIt) {
  const Tensor x = variable(Tensor::full({2}, 3));
  const Tensor copy = Tensor::full({2}, 5).with_origin({.tape = Tape::refusing("a copy")});
  const auto through = [&](Tensor (*use)(const Tensor&)) {
    backward(sum(recompute([use](const Tensors& in) { return Tensors{in[0] * use(in[1])}; }, {x, copy})[0]));
  };
  through([](const Tensor& in) { return detach(in); });
  EXPECT_EQ(gradient(x).values(), (std::vector<float>{5, 5}));
  EXPECT_TRUE(fails_with("backward reached a copy", [&] { through([](const Tensor& in) { return in + 1; }); }));
}

TEST(Misuse, OfWhatARecomputedRegionReadsIsNoWrongGradient) {
  const Tensor x = variable(Tensor::full({2}, 3));
  const Tensor factor = Tensor::full({2}, 2);
  const auto changed_after = [&](const std::function<Tensor(const Tensor&)>& body) {
    const Tensor y = recompute([&](const Tensors& in) { return Tensors{body(in[0])}; }, {x})[0];
    raw::fill(factor, 7);
    backward(sum(y));
  };
  const auto by_reference = [&] {
    Tensor h = x;
    h = recompute([&](const Tensors& /*none*/) { return Tensors{h * h}; }, {})[0];
    backward(sum(h));
  };
  const auto forget_an_input = [&] {
    const auto first_only = [](const Tensors& dy, Slots dx) { dx[0]->add(dy[0]); };
    backward(sum(record("pair", {x, variable(factor)}, Tensors{detach(x), factor}, first_only)[0]));
  };
  expect_refused({
      {"f32[2], or what it is made of, was overwritten",
       [&] { changed_after([&](const Tensor& h) { return h * factor; }); }},
      {"was overwritten after the first run", [&] { changed_after([&](const Tensor& h) { return h * exp(factor); }); }},
      {"uses f32[2], which its first run did not", by_reference},
      {"backward of pair: input 1 wants a gradient and got none", forget_an_input},
      {"recompute: the function is empty", [&] { recompute({}, {x}); }},
      {"own: its backward function is empty", [&] { record("own", {x}, factor, Backward()); }},
  });

  clear_gradient(x);
  changed_after([&](const Tensor& h) {
    raw::copy(factor + detach(h), factor);  // a statistic, on which no gradient depends
    return h * h;
  });
  EXPECT_EQ(gradient(x).values(), (std::vector<float>{6, 6}));
}

TEST(Misuse, OfARecomputedFunctionThatDiffersTheSecondTimeIsNoWrongGradient) {
  const Override deterministic(settings().deterministic, true);
  const Tensor x = variable(ones({300, 70}));
  const auto run = [&](const std::function<Tensor(const Tensor&, bool)>& body) {
    bool again = false;
    const Tensor y = recompute([&](const Tensors& in) { return Tensors{body(in[0], again)}; }, {x})[0];
    again = true;
    backward(sum(y));
    return sum(gradient(x)).item();
  };
  expect_refused({
      {"the result f32[300, 70] differs by 33%",
       [&] { run([](const Tensor& h, bool again) { return h * (again ? 3 : 2); }); }},
      {"f32[300, 70] had a gradient the first time, and has none",
       [&] { run([](const Tensor& h, bool again) { return again ? detach(h) : h; }); }},
      {"a result of shape [300, 70] came out as f32[70, 300]",
       [&] { run([](const Tensor& h, bool again) { return again ? transpose(h * 2) : h * 2; }); }},
  });

  clear_gradient(x);
  const auto constant = [](const Tensor& h, bool /*again*/) {
    const NoGrad no_grad;
    return h * 2;
  };
  EXPECT_EQ(run(constant), 0);
}

TEST(Misuse, OfTensorsInACallbackIsNoDeadlock) {
  const Tensor x = ones({2});
  x.when_ready([&](std::span<const float> /*values*/) { x.values(); });
  EXPECT_TRUE(fails_with("a callback of when_ready, cannot use tensors", [] { synchronize(); }));
}

TEST(Misuse, OfAKernelIsAnError) {
  const Tensor x = Tensor::zeros({2}, DType::f32, Device::cpu);
  EXPECT_TRUE(fails_with("look has no Out", [&] { Kernel<In>("look", [](In /*x*/) {})(x); }));
  stall(Stream::current(Device::cpu), 20'000);
  Kernel<Out>("allocate", [](Out /*x*/) { Tensor::zeros({2}, DType::f32, Device::cpu); })(x);
  EXPECT_TRUE(fails_with("cannot use tensors", [&] { x.values(); }));
}

TEST(Misuse, OfAnIndexIsThrownAlsoIfValuesAreReadOnlyWhenReady) {
  std::promise<void> done;
  const Tensor table = ones({2, 3});
  const Tensor ids = Tensor::from_ints({2}, {1});
  EXPECT_TRUE(fails_with("index 2 is out of range", [&] {
    take_rows(table, ids).when_ready([&](auto /*values*/) { done.set_value(); });
    done.get_future().wait();
    table.when_ready([](auto /*values*/) {});
  }));
}

TEST(Misuse, OfASavedTensorByAReplayIsAnError) {
  const Tensor x = ones({2});
  const Graph graph(default_device(), [&] { raw::add_to(x, x); });
  const Tensor y = sum(variable(ones({2})) * x);
  graph.replay();
  EXPECT_TRUE(fails_with("was overwritten", [&] { backward(y); }));
}

}  // namespace
}  // namespace quern::testing
