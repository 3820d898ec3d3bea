// Kernels against values worked out here, for what the tests of the ops do not reach.
#include <algorithm>
#include <limits>

#include <quern/core/kernels/elementwise.h>
#include <quern/core/kernels/index.h>
#include <quern/core/kernels/matmul.h>
#include <quern/core/kernels/optimizer.h>
#include <quern/core/kernels/random.h>
#include <quern/core/kernels/reduce.h>
#include <quern/core/kernels/softmax.h>

#include "kernel_rig.h"

namespace quern::testing {
namespace {

using KernelValues = StressedTest;
using Floats = std::vector<float>;
using Ints = std::vector<int32_t>;

constexpr float inf = std::numeric_limits<float>::infinity();
constexpr float nan = std::numeric_limits<float>::quiet_NaN();

UpdateState read_state(const Tensor& tensor) {
  UpdateState state;
  std::ranges::copy(tensor.bytes(), std::as_writable_bytes(std::span(&state, 1)).begin());
  return state;
}

TEST_F(KernelValues, HostExpIsWithinTwoUlps) {
  for (int i = -86000; i <= 88000; i += 7) {
    const float x = static_cast<float>(i) / 1000;
    const double exact = std::exp(double{x});
    ASSERT_LE(std::abs(math::exp(x) - exact), std::ldexp(2, std::ilogb(exact) - 23)) << x;
  }
}

TEST_F(KernelValues, HostNormalCdfIsWithinItsStatedError) {
  for (int i = -20000; i <= 20000; ++i) {
    const float x = static_cast<float>(i) / 1000;
    ASSERT_NEAR(math::normal_cdf(x), std::erfc(-x / std::sqrt(2)) / 2, 4e-7) << x;
  }
}

TEST_F(KernelValues, ExpAndSigmoidKeepTheirLimits) {
  const Tensor x = Tensor::from({-inf, -200, 0, 200, inf, nan}, {6});
  const Tensor y = raw::empty_like(x);
  kernels::unary(fn::Exp{}, x, y);
  EXPECT_EQ(raw::slice(y, 0, 0, 5).values(), (Floats{0, 0, 1, inf, inf}));
  EXPECT_TRUE(std::isnan(y.values()[5]));
  kernels::unary(fn::Sigmoid{}, x, y);
  EXPECT_EQ(raw::slice(y, 0, 0, 5).values(), (Floats{0, 0, 0.5, 1, 1}));
  EXPECT_TRUE(std::isnan(y.values()[5]));
}

TEST_F(KernelValues, CopyAndFillAreExactForLargeIntegers) {
  const Tensor x = Tensor::from_ints({16777217, -2147483647, 3, 2147483647}, {2, 2});
  EXPECT_EQ(raw::clone(raw::transpose(x)).ints(), (Ints{16777217, 3, -2147483647, 2147483647}));
  raw::fill(x, 123456789);
  EXPECT_EQ(x.ints(), Ints(4, 123456789));
}

TEST_F(KernelValues, ConversionsTruncateToIntegersAndRoundToEvenBf16) {
  EXPECT_EQ(raw::cast(Tensor::from({-1.9F, 2.9F, 1e20F}, {3}), DType::i32).ints(), (Ints{-1, 2, 2147483647}));
  EXPECT_EQ(raw::cast(Tensor::from({257, 259, 257.5F, -inf}, {4}), DType::bf16).values(),
            (Floats{256, 260, 258, -inf}));
}

TEST_F(KernelValues, ArgmaxTakesTheFirstLargestAndPrefersNan) {
  const Tensor index = Tensor::empty({3}, DType::i32);
  kernels::argmax(Tensor::from({1, 5, 5, 2, /**/ inf, 0, nan, nan, /**/ -inf, -inf, -inf, -inf}, {3, 4}), index);
  EXPECT_EQ(index.ints(), (Ints{1, 2, 0}));
}

TEST_F(KernelValues, SoftmaxSurvivesHugeAndMaskedScores) {
  const Tensor x = Tensor::from({1e4F, -inf, 1e4F, -1e4F}, {1, 4});
  const Tensor y = raw::empty_like(x);
  kernels::softmax(x, y, false);
  EXPECT_TRUE(agrees(y, Tensor::from({0.5, 0, 0.5, 0}, {1, 4}), f32_tolerance));
  const Tensor loss = Tensor::empty({1});
  kernels::cross_entropy(x, Tensor::from_ints({2}, {1}), loss, true);
  EXPECT_NEAR(loss.item(), std::log(2), 0x1p-10);  // the spacing of floats near the scores
  EXPECT_TRUE(agrees(x, Tensor::from({0.5, 0, -0.5, 0}, {1, 4}), 0x1p-10));
}

TEST_F(KernelValues, LongSumsKeepTheirPrecision) {
  constexpr int64_t count = 3'000'001;
  const Tensor x = Tensor::full({1, count, 1}, 0.1);
  const Tensor total = Tensor::full({1, 1}, 1000);
  kernels::sum(x, total, true);
  EXPECT_NEAR(total.item() / (1000 + 0.1 * count), 1, f32_tolerance);
  kernels::sum_squares(raw::reshape(x, {-1}), total, false);
  EXPECT_NEAR(total.item() / (0.01 * count), 1, f32_tolerance);
}

TEST_F(KernelValues, MatmulMatchesLoopsInEveryLayoutAcrossTiles) {
  constexpr int64_t m = 139;
  constexpr int64_t k = 5;
  constexpr int64_t n = 133;
  Rig rig;
  const Tensor a = rig.input({1, m, k}, {.padding = 2});
  const Tensor b = rig.input({1, k, n}, {.padding = 3});
  const Tensor bias = rig.input({n});
  const Tensor addend = rig.input({1, m, n}, {.padding = 1});
  const Floats left = a.values();
  const Floats right = b.values();
  const Floats biases = bias.values();
  Floats expected = addend.values();
  for (int64_t i = 0; i < m * n; ++i) {
    expected[i] += biases[i % n];
    for (int64_t j = 0; j < k; ++j) expected[i] += left[i / n * k + j] * right[j * n + i % n];
  }

  const auto column_major = [&](const Tensor& x) {
    return raw::transpose(rig.holding(raw::transpose(x), {.padding = 1}));
  };
  for (const Tensor& first : {a, column_major(a)}) {
    for (const Tensor& second : {b, column_major(b)}) {
      const Tensor y = rig.output({1, m, n}, {.padding = 2});
      kernels::matmul(first, second, bias, addend, y);
      EXPECT_TRUE(agrees(y, Tensor::from(expected, y.shape()), f32_tolerance))
          << to_string(first.strides()) << " by " << to_string(second.strides());
    }
  }
}

TEST_F(KernelValues, PhiloxGivesItsPublishedFirstBlock) {
  EXPECT_EQ(philox(0, 0), (RandomBits{0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8}));
}

TEST_F(KernelValues, RandomValuesDependOnPositionAlone) {
  const auto draw = [](int64_t offset, int64_t count) {
    const Tensor y = Tensor::empty({count});
    kernels::sample({.spread = 1}, 3, offset, {}, y);
    kernels::dropout({.probability = 0.5F, .key = 4, .offset = offset}, {}, raw::clone(y), {}, y);
    return y;
  };
  EXPECT_TRUE(identical(draw(4099, 5001), raw::slice(draw(0, 10000), 0, 4099, 9100)));
}

TEST_F(KernelValues, SamplesHaveTheirMeanAndVariance) {
  constexpr int64_t count = 40000;
  for (const bool normal : {true, false}) {
    const Tensor y = Tensor::empty({count});
    kernels::sample({.center = 3, .spread = 2, .normal = normal}, 1, 0, {}, y);
    double mean = 0;
    double variance = 0;
    for (const float value : y.values()) {
      mean += double{value} / count;
      variance += std::pow(value - 3, 2) / count;
    }
    // Four standard errors.
    EXPECT_NEAR(mean, 3, 0.04);
    EXPECT_NEAR(variance / (normal ? 4 : 4.0 / 3), 1, 0.03);
  }
}

TEST_F(KernelValues, OptimizersFollowTheirFormulas) {
  const Tensor state = tensor_of({.peak_lr = 0.1F});
  const auto start = [] { return Tensor::full({1}, 2); };
  const Tensors adam{start(), Tensor::zeros({1}), Tensor::zeros({1}), Tensor::empty({1}, DType::bf16)};
  const Tensors sgd{start(), Tensor::zeros({1})};
  double adam_weight = 2;
  double m = 0;
  double v = 0;
  double sgd_weight = 2;
  double velocity = 0;
  int step = 0;
  for (const double unclipped : {0.5, -3.0, 0.25}) {
    const Tensor grad = Tensor::full({1}, unclipped);
    kernels::plan_update({.max_grad_norm = 1, .beta1 = 0.9, .beta2 = 0.95}, Tensor::full({1}, unclipped * unclipped),
                         state);
    kernels::adamw({.first_rate = 0.1F, .second_rate = 0.05F, .eps = 0.01F, .weight_decay = 0.2F}, state, grad, adam[0],
                   adam[1], adam[2], adam[3]);
    kernels::sgd({.momentum = 0.8F, .weight_decay = 0.2F}, state, grad, sgd[0], sgd[1], {});

    ++step;
    const double g = std::clamp(unclipped, -1.0, 1.0);
    m = 0.9 * m + 0.1 * g;
    v = 0.95 * v + 0.05 * g * g;
    adam_weight *= 1 - 0.1 * 0.2;
    adam_weight -= 0.1 * m / (1 - std::pow(0.9, step)) / (std::sqrt(v / (1 - std::pow(0.95, step))) + 0.01);
    velocity = 0.8 * velocity + g + 0.2 * sgd_weight;
    sgd_weight -= 0.1 * velocity;
    EXPECT_NEAR(adam[0].item(), adam_weight, step * 1e-6);  // four ulps a step
    EXPECT_NEAR(sgd[0].item(), sgd_weight, step * 1e-6);
    EXPECT_TRUE(identical(adam[3], raw::cast(adam[0], DType::bf16)));
  }
}

TEST_F(KernelValues, ASkippedStepWritesNothing) {
  const Tensor state = tensor_of({.peak_lr = 0.1F});
  const Tensor grad = Tensor::full({9}, HUGE_VAL);
  const Tensors x{Tensor::full({9}, 2), Tensor::full({9}, 2), Tensor::full({9}, 2), Tensor::full({9}, 2, DType::bf16)};
  kernels::plan_update({.beta1 = 0.9, .beta2 = 0.95}, Tensor::full({1}, HUGE_VAL), state);
  kernels::adamw({.first_rate = 0.1F, .second_rate = 0.05F, .weight_decay = 0.1F}, state, grad, x[0], x[1], x[2], x[3]);
  kernels::sgd({.momentum = 0.9F}, state, grad, x[0], x[1], x[3]);
  for (const Tensor& tensor : x) EXPECT_EQ(tensor.values(), Floats(9, 2));
  EXPECT_EQ(read_state(state).steps, 1);
  EXPECT_EQ(read_state(state).updates, 0);
}

TEST_F(KernelValues, AnIndexOutOfRangeIsAnErrorAndWritesNothingOutside) {
  const auto is_refused = [](const std::function<void()>& launch) {
    return fails_with("out of range", [&] {
      launch();
      synchronize();
    });
  };
  for (const int32_t bad : {-1, 4}) {
    Rig rig;
    const Tensor ids = rig.ids({4}, bad, bad + 1);
    const Tensor columns = rig.ids({4, 4}, bad, bad + 1);
    const Tensor x = rig.input({4, 4});
    const Tensor y = rig.input({4, 4});
    EXPECT_TRUE(is_refused([&] { kernels::take_rows(x, ids, y); })) << bad;
    EXPECT_TRUE(is_refused([&] { kernels::add_rows(x, ids, y); })) << bad;
    EXPECT_TRUE(is_refused([&] { kernels::gather(x, columns, y); })) << bad;
    EXPECT_TRUE(is_refused([&] { kernels::scatter_add(x, columns, y); })) << bad;
    EXPECT_TRUE(is_refused([&] { kernels::cross_entropy(y, rig.ids({4}, 4, 5), rig.output({4}), true); }));
    EXPECT_TRUE(rig.guards_are_intact());
  }
}

}  // namespace
}  // namespace quern::testing
