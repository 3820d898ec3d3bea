#include <numbers>

#include <quern/core/graph.h>
#include <quern/nn/module.h>
#include <quern/nn/optimizer.h>

#include "misuse.h"
#include "numerics.h"

namespace quern::testing {
namespace {

using Floats = std::vector<float>;

/// The first two are neighbours in memory, with no padding between them. The last is a vector.
constexpr int64_t first_size = 64;
constexpr int64_t matrix_elements = first_size + 15;
constexpr int64_t elements = matrix_elements + 7;

/// A loss that is linear in the weights, so that its input is their gradient.
class Weights final : public nn::Module {
 public:
  explicit Weights(const char* frozen = nullptr, DType dtype = DType::f32) {
    add_parameter("first", {8, 8}, nn::Init::normal(1));
    add_parameter("second", {3, 5}, nn::Init::normal(1));
    add_parameter("vector", {7}, nn::Init::normal(1));
    if (frozen != nullptr) nn::freeze(*this, frozen);
    nn::initialize(*this, {.dtype = dtype});
  }

  Tensor masters() { return flatten(&nn::Parameter::full); }
  Tensor values() { return flatten(&nn::Parameter::value); }

 private:
  Tensor forward(const Tensor& gradient) override { return sum(values() * gradient); }

  Tensor flatten(Tensor (nn::Parameter::*read)() const) {
    Tensors parts;
    for (const nn::Parameter& parameter : parameters()) parts.push_back(reshape((parameter.*read)(), {-1}));
    return concat(parts);
  }
};

Tensor gradient_at(int step) { return fixed_values({elements}, step); }

void train(Weights& model, nn::Optimizer& optimizer, const Tensor& gradient, const Tensor& cancel = {}) {
  backward(model(gradient));
  optimizer.step(cancel);
}

/// What one element's weight loses in a step. `decays` is false for vectors.
using Formula = std::function<double(int step, int64_t element, double weight, double gradient, bool decays)>;

/// Compares each of five updates, rather than the weights, whose size would hide an error.
void expect_formula(Weights& model, nn::Optimizer& optimizer, const Formula& formula) {
  for (int step = 1; step <= 5; ++step) {
    const Tensor before = model.masters();
    const Floats weights = before.values();
    const Floats gradient = gradient_at(step).values();
    Floats expected;
    for (int64_t i = 0; i < elements; ++i)
      expected.push_back(static_cast<float>(formula(step, i, weights[i], gradient[i], i < matrix_elements)));
    train(model, optimizer, gradient_at(step));
    EXPECT_TRUE(close((before - model.masters()).values(), expected, f32_tolerance)) << "step " << step;
    EXPECT_EQ(optimizer.report().step, step);
    EXPECT_NEAR(optimizer.report().grad_norm, magnitude(gradient), 1e-4);
  }
}

using Optimizers = StressedTest;

TEST_F(Optimizers, AdamWFollowsItsFormulaAndDecaysOnlyMatrices) {
  Weights model;
  nn::AdamW optimizer(model.parameters(), {.lr = 0.1, .beta1 = 0.8, .beta2 = 0.9, .eps = 0.01, .weight_decay = 0.3});
  std::vector<double> m(elements);
  std::vector<double> v(elements);
  expect_formula(model, optimizer, [&](int step, int64_t i, double weight, double gradient, bool decays) {
    m[i] = 0.8 * m[i] + 0.2 * gradient;
    v[i] = 0.9 * v[i] + 0.1 * gradient * gradient;
    const double direction = m[i] / (1 - std::pow(0.8, step)) / (std::sqrt(v[i] / (1 - std::pow(0.9, step))) + 0.01);
    return 0.1 * (direction + (decays ? 0.3 * weight : 0));
  });
}

TEST_F(Optimizers, SgdFollowsItsFormulaWithAndWithoutMomentum) {
  for (const double momentum : {0.0, 0.9}) {
    Weights model;
    nn::Sgd optimizer(model.parameters(), {.lr = 0.1, .momentum = momentum, .weight_decay = 0.3});
    std::vector<double> m(elements);
    expect_formula(model, optimizer, [&](int /*step*/, int64_t i, double weight, double gradient, bool decays) {
      m[i] = momentum * m[i] + gradient + (decays ? 0.3 * weight : 0);
      return 0.1 * m[i];
    });
  }
}

TEST_F(Optimizers, ClippingScalesAllGradientsTogetherAndOnlyDownwards) {
  for (const double limit : {2.0, 1000.0}) {
    Weights model;
    nn::Sgd optimizer(model.parameters(), {.lr = 1, .max_grad_norm = limit});
    std::vector<double> scales{0};
    for (int step = 1; step <= 5; ++step)
      scales.push_back(std::min(1.0, limit / magnitude(gradient_at(step).values())));
    expect_formula(model, optimizer, [&](int step, int64_t /*i*/, double /*weight*/, double gradient, bool /*decays*/) {
      return gradient * scales[step];
    });
  }
}

TEST_F(Optimizers, TheFirstAdamWStepMovesEveryWeightByTheRateEagerlyAndInAGraph) {
  for (const bool captured : {false, true}) {
    Weights model;
    nn::AdamW optimizer(model.parameters(), {.lr = 0.25, .weight_decay = 0});
    const Tensor before = model.masters();
    const Tensor gradient = gradient_at(1) * 100;
    const auto step = [&] { train(model, optimizer, gradient); };
    captured ? Graph(default_device(), step).replay() : step();
    EXPECT_TRUE(agrees(before - model.masters(), gradient / abs(gradient) * 0.25, f32_tolerance));
    EXPECT_EQ(optimizer.report().step, 1);
  }
}

TEST_F(Optimizers, SchedulesGiveTheirRates) {
  using enum Schedule::Type;
  const double swing = 2 * std::numbers::sqrt2;
  const std::vector<std::pair<Schedule::Type, std::vector<double>>> cases{
      {constant, {5, 10, 10, 10, 10, 10, 10, 10}},
      {linear, {5, 10, 10, 8, 6, 4, 2, 2}},
      {cosine, {5, 10, 10, 6 + swing, 6, 6 - swing, 2, 2}},
      {wsd, {5, 10, 10, 10, 10, 6, 2, 2}},
  };
  for (const auto& [type, rates] : cases) {
    Weights model;
    const Schedule schedule{.type = type, .warmup_steps = 2, .total_steps = 6, .decay_steps = 2, .min_lr = 2};
    nn::Sgd optimizer(model.parameters(), {.lr = 10, .schedule = schedule});
    for (const double rate : rates) {
      const Tensor before = model.masters();
      train(model, optimizer, Tensor::full({}, 1));
      EXPECT_NEAR(optimizer.report().lr, rate, 1e-5) << "schedule " << static_cast<int>(type);
      EXPECT_TRUE(close((before - model.masters()).values(), Floats(elements, rate), f32_tolerance));
    }
  }
}

TEST_F(Optimizers, ReplaysMatchEagerStepsThroughWarmUpDecayASkipAndANewRate) {
  settings().deterministic = true;
  const auto run = [](bool captured, bool compact) {
    Weights model(nullptr, DType::bf16);
    const Schedule schedule{.type = Schedule::Type::cosine, .warmup_steps = 3, .total_steps = 10};
    nn::AdamW optimizer(model.parameters(), {.lr = 0.1, .max_grad_norm = 1, .schedule = schedule, .compact = compact});
    const Tensor gradient = Tensor::empty({elements});
    const auto step = [&] { train(model, optimizer, gradient); };
    const Graph graph(default_device(), step);
    for (int n = 1; n <= 10; ++n) {
      raw::copy(gradient_at(n) * (n == 5 ? INFINITY : 1), gradient);
      if (n == 7) optimizer.set_lr(0.5);
      captured ? graph.replay() : step();
    }
    EXPECT_NEAR(optimizer.report().lr, schedule.rate(0.5, 10), 1e-7);
    EXPECT_TRUE(identical(model.values(), cast(model.masters(), DType::bf16)));
    return model.masters();
  };
  for (const bool compact : {false, true}) EXPECT_TRUE(identical(run(true, compact), run(false, compact)));
}

/// One long vector, after 600 steps in which its gradient alternates between 1 and 2. Its moments come last.
Tensors after_long_run(bool compact, Device device = default_device()) {
  struct Vector final : nn::Module {
    nn::Parameter weight = add_parameter("weight", {9001}, nn::Init::constant(0));
    Tensor forward(const Tensor& gradient) override { return sum(weight.value() * gradient); }
  } model;
  nn::initialize(model, {.device = device});
  nn::AdamW optimizer(model.parameters(), {.beta2 = 0.999, .compact = compact});
  raw::fill(optimizer.moments(0)[1], 4);
  const Tensors gradients{Tensor::full({}, 1, DType::f32, device), Tensor::full({}, 2, DType::f32, device)};
  for (int step = 0; step < 600; ++step) {
    backward(model(gradients[step % 2]));
    optimizer.step();
  }
  return {model.weight.full(), optimizer.moments(0)[0], optimizer.moments(0)[1]};
}

// No step changes the second moment by as much as 1 in 1000, so rounding to nearest would leave it at 4.
TEST(CompactMoments, AreUnbiasedWhereTheNearestValueWouldStall) {
  const Tensors exact = after_long_run(false);
  const Tensors compact = after_long_run(true);
  EXPECT_LT(exact[2].values().front(), 3.4);
  for (size_t i = 0; i < exact.size(); ++i) {
    EXPECT_EQ(compact[i].dtype(), i == 0 ? DType::f32 : DType::bf16);
    const Tensor ratio = cast(compact[i], DType::f32) / exact[i];
    // Each of 600 roundings has a deviation of up to 0.2%: 3% for an element, and 0.03% for the mean of all.
    EXPECT_NEAR(mean(ratio).item(), 1, 1e-3) << i;
    EXPECT_TRUE(close(raw::cast(compact[i], DType::f32), exact[i], 0.04)) << i;
  }
}

TEST(CompactMoments, GetTheSameDrawsOnTheGpuAsOnTheCpu) {
  if (default_device() == Device::cpu) GTEST_SKIP() << "needs --device=cuda";
  const Tensors expected = after_long_run(true, Device::cpu);
  const Tensors actual = after_long_run(true);
  // A fused multiply-add tips a rounding now and then. With other draws, few second moments would be equal.
  for (const size_t i : {1, 2})
    EXPECT_GT(mean(cast(equal(raw::move_to(actual[i], Device::cpu), expected[i]), DType::f32)).item(), 0.95);
}

TEST_F(Optimizers, CompactMomentsMoveWeightsAlmostAsExactOnesDo) {
  const auto movement = [](bool compact) {
    Weights model;
    nn::AdamW optimizer(model.parameters(), {.lr = 0.01, .compact = compact});
    const Tensor before = model.masters();
    for (int step = 1; step <= 40; ++step) train(model, optimizer, gradient_at(step));
    return model.masters() - before;
  };
  EXPECT_TRUE(close(movement(true), movement(false), bf16_tolerance));
}

TEST_F(Optimizers, SkippedCancelledAndDiscardedGradientsLeaveNoTrace) {
  settings().deterministic = true;
  Weights model;
  Weights reference;
  nn::AdamW optimizer(model.parameters());
  nn::AdamW undisturbed(reference.parameters());
  for (int round = 1; round <= 3; ++round) {
    for (int skips = 0; const float bad : {INFINITY, NAN}) {
      const Tensor gradient = gradient_at(9);
      raw::fill(raw::slice(gradient, 0, elements - 1, elements), bad);
      train(model, optimizer, gradient);
      EXPECT_EQ(optimizer.report().skips_in_a_row, ++skips);
      EXPECT_EQ(optimizer.applied().item(), 0);
    }
    train(model, optimizer, gradient_at(9), /*cancel=*/Tensor::full({1}, 2, DType::i32));
    EXPECT_EQ(optimizer.applied().item(), 0);
    backward(model(gradient_at(9)));
    optimizer.zero_grad();

    train(model, optimizer, gradient_at(round), /*cancel=*/Tensor::zeros({}, DType::i32));
    train(reference, undisturbed, gradient_at(round));
    EXPECT_TRUE(identical(model.masters(), reference.masters()));
    EXPECT_EQ(optimizer.report().skips_in_a_row, 0);
    EXPECT_EQ(optimizer.applied().item(), 1);
    EXPECT_EQ(optimizer.steps().item(), 3 * round);  // a skipped step counts, and a cancelled one does not
  }
}

TEST_F(Optimizers, FrozenWeightsAndThoseLeftOutAreUntouchedUnderWeightDecay) {
  for (const bool frozen : {true, false}) {
    Weights model(frozen ? "second" : nullptr);
    nn::Parameters given = model.parameters();
    if (!frozen) given.erase(given.begin() + 1);
    nn::AdamW optimizer(given, {.lr = 0.1, .weight_decay = 0.5});
    const Tensor before = model.masters();
    for (int step = 1; step <= 3; ++step) train(model, optimizer, Tensor::full({}, 1));
    const Floats unchanged = equal(model.masters(), before).values();
    for (int64_t i = 0; i < elements; ++i) EXPECT_EQ(unchanged[i], i >= first_size && i < matrix_elements) << i;
    EXPECT_NEAR(optimizer.report().grad_norm, std::sqrt(elements - 15), 1e-5);
  }
}

TEST_F(Optimizers, AParameterThatBackwardDidNotReachKeepsNoEarlierGradient) {
  Weights model;
  nn::Sgd optimizer(model.parameters(), {.lr = 1});
  train(model, optimizer, gradient_at(1));
  const Tensor before = model.masters();
  backward(sum(model.parameters().front()));
  optimizer.step();
  Floats expected(first_size, 1);
  expected.resize(elements);
  EXPECT_TRUE(close((before - model.masters()).values(), expected, f32_tolerance));
}

TEST_F(Optimizers, BadOptionsAreRefusedByName) {
  Weights model;
  Weights all_frozen("*");
  const nn::Parameters parameters = model.parameters();
  const auto adamw = [&](const nn::AdamWOptions& options) -> std::function<void()> {
    return [&parameters, options] { const nn::AdamW optimizer(parameters, options); };
  };
  expect_refused({
      {"lr is -1", adamw({.lr = -1})},
      {"lr is nan", adamw({.lr = NAN})},
      {"lr is 1e+39", adamw({.lr = 1e39})},
      {"beta2 is 1", adamw({.beta2 = 1})},
      {"eps must be above 0", adamw({.eps = 0})},
      {"weight_decay is -0.1", adamw({.weight_decay = -0.1})},
      {"max_grad_norm is nan", adamw({.max_grad_norm = NAN})},
      {"min_lr is -1", adamw({.schedule = {.min_lr = -1}})},
      {"warmup_steps is -5", adamw({.schedule = {.warmup_steps = -5}})},
      {"needs total_steps", adamw({.schedule = {.type = Schedule::Type::cosine}})},
      {"momentum is 1.5", [&] { const nn::Sgd optimizer(parameters, {.momentum = 1.5}); }},
      {"first is given twice", [&] { const nn::Sgd optimizer({parameters[0], parameters[0]}); }},
      {"no trainable parameter", [&] { const nn::Sgd optimizer(all_frozen.parameters()); }},
      {"cancel must be one value, not f32[2]", [&] { nn::Sgd(parameters).step(Tensor::zeros({2})); }},
  });
}

}  // namespace
}  // namespace quern::testing
