// The tape, custom functions, recomputation and auxiliary losses, with no modules.
#include <quern/autograd/fused.h>
#include <quern/autograd/gradcheck.h>
#include <quern/autograd/random.h>
#include <quern/autograd/recompute.h>
#include <quern/autograd/tape.h>
#include <quern/core/graph.h>

#include "numerics.h"

namespace quern::testing {
namespace {

using Floats = std::vector<float>;
using Function = std::function<Tensors(const Tensors&)>;

Tensor leaf(const Floats& values) { return variable(Tensor::from(values, {std::ssize(values)})); }

Tensor random_leaf(const Shape& shape, uint64_t seed) { return variable(fixed_values(shape, seed)); }

/// `x`, with `action` run when its gradient passes.
Tensor watch(const Tensor& x, const std::function<void()>& action) {
  return record("watch", {x}, x, [action](const Tensor& dy, Slots dx) {
    action();
    dx[0]->add(dy);
  });
}

Tensor square(const Tensor& x, double slope = 2) {
  return record("square", {x}, detach(x) * detach(x),
                [slope, x = Saved(x)](const Tensor& dy, Slots dx) { dx[0]->add(slope * *x * dy); });
}

/// Puts all of `body`'s ops on one tape, as a module call does.
Tensor on_one_tape(const std::function<Tensor()>& body) {
  const Override tape(current_pass().tape, std::make_shared<Tape>());
  return body();
}

class Tapes : public StressedTest {
  Pass pass_;
  PassScope scope_{pass_};
};

TEST_F(Tapes, BackwardIsForwardInReverseAndPassesOverWhatTheLossDoesNotUse) {
  const Tensor x = leaf({1});
  std::string order;
  const auto forward = [&] {
    const auto step = [&](char name, const Tensor& input) { return watch(input, [&order, name] { order += name; }); };
    const Tensor a = step('a', x);
    const Tensor b = step('b', x);
    const Tensor c = step('c', a);
    step('!', c);
    const Tensor d = step('d', b);
    return step('e', c) + d + a;
  };
  backward(forward());
  backward(on_one_tape(forward));
  EXPECT_EQ(order, "edcbaedcba");
  EXPECT_EQ(gradient(x).item(), 6);
}

TEST_F(Tapes, GradientsAddUpUntilTheyAreCleared) {
  const Tensor x = leaf({1, 2});
  EXPECT_EQ(gradient(x).values(), (Floats{0, 0}));
  const Tensor first = sum(x * x);
  const Tensor second = sum(x * 10);
  backward(first);
  const Tensor so_far = gradient(x);
  backward(second);
  EXPECT_EQ(so_far.values(), (Floats{2, 4}));
  EXPECT_EQ(gradient(x).values(), (Floats{12, 14}));
  clear_gradient(x);
  const Tensor seed = Tensor::from({1, -1}, {2});
  const Tensor y = x + 1;
  backward({y * 3, y, x}, {seed, seed, seed});
  EXPECT_EQ(gradient(x).values(), (Floats{5, -5}));
  EXPECT_EQ(seed.values(), (Floats{1, -1}));
}

TEST_F(Tapes, SavedTensorsAreReleasedAsBackwardPassesThem) {
  constexpr int64_t bytes = 4096;
  const Tensor x = random_leaf({bytes / 4}, 1);
  const int64_t rest = memory_stats().used;
  std::vector<int64_t> used;
  const auto forward = [&] {
    Tensor y = x;
    for (int layer = 0; layer < 5; ++layer) y = watch(sin(y), [&] { used.push_back(memory_stats().used); });
    return sum(y * 2);
  };
  for (const bool one_tape : {false, true}) {
    used.clear();
    {
      const Tensor loss = one_tape ? on_one_tape(forward) : forward();
      backward(loss);
      EXPECT_LT(memory_stats().used - rest, bytes);
    }
    ASSERT_EQ(used.size(), 5);
    for (size_t i = 1; i < used.size(); ++i) EXPECT_EQ(used[i - 1] - used[i], bytes) << i;
    EXPECT_EQ(memory_stats().used, rest);
  }
}

TEST_F(Tapes, AForwardPassThatIsDroppedFreesItselfHoweverLongItIs) {
  const Tensor x = leaf({1});
  const int64_t rest = memory_stats().used;
  on_one_tape([&] { return recompute([](const Tensors& in) { return Tensors{sin(sin(in[0]))}; }, {sin(x)})[0]; });
  Tensor y = sin(sin(x));
  for (int i = 0; i < 100'000; ++i) y = record("same", {y}, y, [](const Tensor& /*dy*/, Slots /*dx*/) {});
  y = {};
  EXPECT_EQ(memory_stats().used, rest);
}

TEST_F(Tapes, OverwritingASavedTensorIsAnErrorEvenThroughAView) {
  const Tensor x = leaf({1, 2});
  const Tensor saved = x + 1;
  const Tensor loss = sum(sin(saved));
  raw::fill(raw::slice(saved, 0, 1, 2), 0);
  EXPECT_TRUE(fails_with("backward of sin: f32[2] was overwritten", [&] { backward(loss); }));

  const Tensor unsaved = x + 1;
  const Tensor other_loss = sum(unsaved * 3);
  raw::fill(unsaved, 0);
  backward(other_loss);
  EXPECT_EQ(gradient(x).values(), (Floats{3, 3}));
}

TEST_F(Tapes, NothingIsRecordedOrKeptUnderNoGrad) {
  const Tensor x = random_leaf({1024}, 1);
  const int64_t rest = memory_stats().used;
  Tensor constant;
  {
    const NoGrad outer;
    std::make_unique<NoGrad>().reset();
    constant = sin(sin(sin(x)));
  }
  EXPECT_FALSE(wants_gradient(constant));
  EXPECT_EQ(memory_stats().used - rest, 4096);
  backward(sum(x * constant + detach(x)));
  EXPECT_TRUE(identical(gradient(x), constant));
}

TEST_F(Tapes, ACustomFunctionIsToldWhichGradientsExistAndWhichAreWanted) {
  const Tensor x = leaf({1, 2});
  const Tensor factor = Tensor::from({3, 4}, {2});
  const Tensors results = record("several", {factor, x}, Tensors{detach(x) + 1, arange(2), detach(x) * factor},
                                 [factor = Saved(factor)](const Tensors& dy, Slots dx) {
                                   EXPECT_FALSE(dy[0] || dy[1] || dx[0]);
                                   dx[1]->add(dy[2] * *factor);
                                 });
  EXPECT_FALSE(wants_gradient(results[1]));
  backward(sum(square(results[2])));
  EXPECT_EQ(gradient(x).values(), (Floats{18, 64}));
}

TEST_F(Tapes, TheGradientCheckerPassesARightGradientAndCatchesWrongOnes) {
  const Tensors inputs{random_leaf({5}, 1), random_leaf({5}, 2)};
  const auto check = [&](const std::function<Tensor(const Tensor&)>& op) {
    return
        [&inputs, op] { check_gradients([&](const Tensors& in) { return dropout(in[0], 0.2) + op(in[1]); }, inputs); };
  };
  EXPECT_NO_THROW(check([](const Tensor& x) { return square(x); })());
  for (const double slope : {2.02, -2.0, 0.0, double{NAN}})
    EXPECT_TRUE(fails_with("gradient of input 1", check([=](const Tensor& x) { return square(x, slope); }))) << slope;
  const auto loses_the_last = [](const Tensor& x) { return concat({slice(x, 0, 0, 4), detach(slice(x, 0, 4, 5))}); };
  EXPECT_TRUE(fails_with("at element 4 backward gives 0", check(loses_the_last)));
  const auto ignores_strides = [](const Tensor& x) {
    return record("same", {x}, raw::clone(x), [](const Tensor& dy, Slots dx) {
      dx[0]->add(Tensor(dy.storage(), dy.dtype(), dy.shape(), row_major_strides(dy.shape()), dy.offset()));
    });
  };
  EXPECT_TRUE(fails_with("input 1, f32[5], is wrong where dy is not contiguous", check(ignores_strides)));
}

TEST_F(Tapes, DrawsFollowTheSeedAndTheStepCounter) {
  set_seed(7);
  const Floats first = randn({8}).values();
  EXPECT_NE(randn({8}).values(), first);
  set_seed(8);
  EXPECT_NE(randn({8}).values(), first);
  set_seed(7);
  EXPECT_EQ(randn({8}).values(), first);

  current_pass().step = Tensor::zeros({1}, DType::i32);
  Tensor replayed;
  set_seed(7);
  const Graph graph(default_device(), [&] { replayed = randn({8}); });
  for (int step = 1; step <= 2; ++step) {
    raw::fill(current_pass().step, step);
    graph.replay();
    set_seed(7);
    EXPECT_TRUE(identical(replayed, randn({8})));
    EXPECT_NE(replayed.values(), first);
  }
}

TEST_F(Tapes, AnAuxiliaryLossIsWeightedByItsMicrobatchsShare) {
  const Tensor x = leaf({1, 2});
  const MicrobatchScope scope(0, 4);
  backward(on_one_tape([&] {
    add_auxiliary_loss(sum(x * x));
    return sum(x * 10);
  }));
  EXPECT_EQ(gradient(x).values(), (Floats{10.5, 11}));
  EXPECT_EQ(current_pass().auxiliary_loss.item(), 1.25);
}

class Recomputation : public Tapes {
 protected:
  /// Calls a region, directly or through `recompute`.
  using Call = std::function<Tensors(const Function& region, const Tensors& inputs)>;

  /// Compares the loss, the auxiliary loss, both gradients and the next random draw.
  static void expect_no_change(const std::function<Tensor(const Call&, const Tensor& x, const Tensor& w)>& model) {
    settings().deterministic = true;
    const auto run = [&](const Call& call) {
      Pass pass{.auxiliary_loss = Tensor::zeros({})};
      const PassScope scope(pass);
      const Tensor x = random_leaf({7, 9}, 1);
      const Tensor w = random_leaf({9, 9}, 2);
      const Tensor loss = on_one_tape([&] { return model(call, x, w); });
      backward(loss);
      return Tensors{loss, pass.auxiliary_loss, gradient(x), gradient(w), randn({3})};
    };
    const Tensors plain = run([](const Function& region, const Tensors& inputs) { return region(inputs); });
    const Tensors recomputed = run(recompute);
    for (size_t i = 0; i < plain.size(); ++i) EXPECT_TRUE(identical(recomputed[i], plain[i])) << "result " << i;
  }
};

TEST_F(Recomputation, ChangesNoBitWithDropoutAndInputsThatAreAlsoUsedOutside) {
  expect_no_change([](const Call& call, Tensor x, const Tensor& w) {
    const auto block = [w](const Tensors& in) {
      return Tensors{dropout(tanh(linear(in[0], w)), 0.3, in[0]) * sin(in[0]), cos(in[0])};
    };
    for (int layer = 0; layer < 3; ++layer) x = dropout(call(block, {x})[0], 0.2) + sigmoid(x);
    return sum(x * x);
  });
}

TEST_F(Recomputation, ChangesNoBitWhenNestedOrGivenTokenIdsOrCapturingAnActivation) {
  expect_no_change([](const Call& call, const Tensor& x, const Tensor& w) {
    const auto inner = [captured = sin(x)](const Tensors& in) { return Tensors{dropout(in[0] * captured, 0.5)}; };
    const auto outer = [=](const Tensors& in) { return call(inner, {dropout(take_rows(w, in[0]), 0.5)}); };
    return sum(exp(call(outer, {arange(7), Tensor()})[0] * 0.1));
  });
}

TEST_F(Recomputation, CountsAnAuxiliaryLossOnceEvenIfNoGradientReachesTheOutputs) {
  for (const bool through_outputs : {true, false}) {
    expect_no_change([=](const Call& call, const Tensor& x, const Tensor& w) {
      const auto router = [w](const Tensors& in) {
        const Tensor scores = linear(in[0], w);
        add_auxiliary_loss(mean(scores * scores));
        return Tensors{argmax(scores, -1), scores};
      };
      const Tensors chosen = call([=](const Tensors& in) { return call(router, in); }, {x});
      return sum(through_outputs ? sin(chosen[1]) : take_rows(transpose(x), chosen[0]));
    });
  }
}

TEST_F(Recomputation, LeavesAnInputThatItGivesNoGradientToALaterBackward) {
  const Tensor x = variable(ones({2}));
  const Tensor weight = variable(ones({2}));
  const Tensor h = x * 3;
  backward(sum(recompute([&](const Tensors& in) { return Tensors{detach(in[0]) * weight}; }, {h})[0]));
  backward(sum(h));
  EXPECT_EQ(gradient(x).values(), (std::vector<float>{3, 3}));
}

TEST_F(Recomputation, KeepsOnlyItsInputsAndRefusesOverwrittenOnes) {
  const Override deterministic(settings().deterministic, true);
  const Tensor x = random_leaf({65536}, 1);
  const int64_t rest = memory_stats().used;
  const Tensor y = recompute([](const Tensors& in) { return Tensors{sin(sin(sin(in[0])))}; }, {x})[0];
  EXPECT_EQ(memory_stats().used - rest, y.byte_count() + 4096) << "the result, and a sample of it";
  raw::fill(x, 0);
  EXPECT_TRUE(fails_with("backward of recompute: f32[65536] was overwritten", [&] { backward(sum(y)); }));
}

}  // namespace
}  // namespace quern::testing
