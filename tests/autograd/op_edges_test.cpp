// What a table of ordinary inputs does not show: ties, infinities, empty tensors and dropout's masks.
#include <algorithm>
#include <cmath>
#include <limits>

#include <quern/autograd/random.h>
#include <quern/autograd/tape.h>

#include "op_case.h"

namespace quern::testing {
namespace {

using OpEdges = StressedTest;
using Floats = std::vector<float>;

constexpr float inf = std::numeric_limits<float>::infinity();

double share_of_zeros(const Tensor& x) {
  return static_cast<double>(std::ranges::count(x.values(), 0.F)) / static_cast<double>(x.numel());
}

TEST_F(OpEdges, MixingBf16WithF32GivesF32) {
  const Tensor narrow = ones({2, 2}, DType::bf16);
  EXPECT_EQ((narrow * narrow + 1).dtype(), DType::bf16);
  EXPECT_EQ((narrow + ones({2})).dtype(), DType::f32);
  EXPECT_EQ(matmul(narrow, ones({2, 2})).dtype(), DType::f32);
  EXPECT_EQ(sum(narrow).dtype(), DType::f32);
  EXPECT_EQ(linear(ones({2}), narrow).dtype(), DType::bf16);
}

TEST_F(OpEdges, TheFirstOfEqualValuesGetsTheGradient) {
  const Tensor x = variable(Tensor::from({1, 3, 3, 1}, {4}));
  backward(max(x, 0) + 2 * min(x, 0));
  EXPECT_EQ(gradient(x).values(), (Floats{2, 1, 0, 0}));
}

TEST_F(OpEdges, NanIsNeverHidden) {
  const Tensor x = Tensor::from({1, std::numeric_limits<float>::quiet_NaN(), 2}, {3});
  const Tensor one = ones({3});
  for (const Tensor& y :
       {relu(x), clamp(x, 0, 1), maximum(x, one), maximum(one, x), minimum(x, one), minimum(one, x), max(x, 0),
        min(x, 0), softmax(x), gelu_tanh(x), cross_entropy(x, Tensor::from_ints({0}, {}))}) {
    EXPECT_TRUE(std::isnan(sum(y).item()));
  }
}

TEST_F(OpEdges, LogsumexpSurvivesHugeAndMaskedScores) {
  const Floats y = logsumexp(Tensor::from({1000, 1000, -inf, 3, -inf, -inf}, {3, 2}), 1).values();
  EXPECT_FLOAT_EQ(y[0], 1000 + std::log(2.F));
  EXPECT_FLOAT_EQ(y[1], 3);
  EXPECT_EQ(y[2], -inf);
}

TEST_F(OpEdges, EmptyTensorsPassThrough) {
  const Tensor x = variable(ones({0, 3}));
  const Tensor table = variable(ones({2, 3}));
  const Tensor y = concat({exp(x) * ones({3}), take_rows(table, arange(0)), table});
  EXPECT_EQ(sum(x, 0).values(), Floats(3, 0));
  backward(sum(y));
  EXPECT_EQ(gradient(table).values(), Floats(6, 1));
}

TEST_F(OpEdges, AProductOverNoTermsIsZero) {
  EXPECT_EQ(matmul(ones({2, 0}), ones({0, 3})).values(), Floats(6, 0));
  const Tensor weight = variable(ones({2, 3}));
  const Tensor bias = variable(ones({2}));
  backward(sum(linear(ones({0, 3}), weight, bias)));
  EXPECT_EQ(gradient(weight).values(), Floats(6, 0));
  EXPECT_EQ(gradient(bias).values(), Floats(2, 0));
}

TEST_F(OpEdges, ALossWithNoScoredTargetIsZero) {
  const Tensor weight = variable(ones({5, 3}));
  const Tensor loss = linear_cross_entropy(ones({2, 3}), weight, Tensor::from_ints({-1, -100}, {2}));
  backward(loss);
  EXPECT_EQ(loss.item(), 0);
  EXPECT_EQ(gradient(weight).values(), Floats(15, 0));
}

TEST_F(OpEdges, Bf16WeightsSumTheirGradientsInOneF32Buffer) {
  const Tensor x = fixed_values({33, 16}, 1);
  const Tensor dy = fixed_values({33, 24}, 2);
  const auto parameters = [](const Tensor& values, const Tensor& sums) {
    const auto part = [&](int64_t begin, int64_t end) {
      return raw::slice(values, 0, begin, end)
          .with_origin({.slot = GradientSlot::of_leaf(raw::slice(sums, 0, begin, end))});
    };
    return Tensors{part(0, 8), part(8, 24)};
  };
  const Tensor weight_sums = Tensor::empty({24, 16});
  const Tensor bias_sums = Tensor::empty({24});
  const Tensors weights = parameters(fixed_values({24, 16}, 3, DType::bf16), weight_sums);
  const Tensors biases = parameters(fixed_values({24}, 4, DType::bf16), bias_sums);
  for (int microbatch = 0; microbatch < 3; ++microbatch) backward({joint_linear(x, weights, biases)}, {dy});
  EXPECT_TRUE(agrees(weight_sums, 3 * matmul(transpose(dy), x), f32_tolerance));
  EXPECT_TRUE(agrees(bias_sums, 3 * sum(dy, 0), f32_tolerance));
}

TEST_F(OpEdges, DropoutKeepsTheMeanAndDrawsAnewOnEachCall) {
  set_seed(1);
  const Tensor x = ones({40000});
  const Tensor y = dropout(x, 0.25);
  // Five standard errors.
  EXPECT_NEAR(share_of_zeros(y), 0.25, 0.011);
  EXPECT_NEAR(share_of_zeros(y * dropout(x, 0.25)), 1 - 0.75 * 0.75, 0.013);
  EXPECT_FLOAT_EQ(max(y, 0).item(), 1 / 0.75F);
}

TEST_F(OpEdges, EvaluationDropsNothing) {
  const Evaluation evaluation;
  const Tensor x = fixed_values({1, 5, 3, 4}, 1);
  EXPECT_TRUE(identical(dropout(x, 0.5, x), x + x));
  EXPECT_TRUE(identical(packed_attention(x, 1, {.dropout = 0.5}), packed_attention(x, 1)));
}

TEST_F(OpEdges, AttentionDropsTheSameProbabilitiesForwardAndBackward) {
  constexpr int64_t size = 64;
  const Shape shape{2, size, 2, size};
  const auto attend = [](const Tensors& x, int32_t step) {
    Pass pass{.step = Tensor::from_ints({step}, {1})};
    const PassScope scope(pass);
    return attention(x[0], x[1], x[2], {.causal = false, .dropout = 0.25});
  };
  const auto by_head = [](const Tensor& x) { return transpose(cast(x, DType::f32), 1, 2); };

  // With equal scores and the identity for values, the output is the mask, whichever kernel draws it.
  const Tensor positions = cast(arange(size), DType::bf16);
  const Tensor identity = expand(equal(reshape(positions, {size, 1, 1}), positions), shape);
  const Tensor zeros = Tensor::zeros(shape, DType::bf16);
  const auto kept_at = [&](int32_t step) { return by_head(less(zeros, attend({zeros, zeros, identity}, step))); };
  const Tensor kept = kept_at(1);
  EXPECT_NEAR(share_of_zeros(kept), 0.25, 0.02);
  EXPECT_NEAR(share_of_zeros(kept * kept_at(2)), 1 - 0.75 * 0.75, 0.02);

  Tensors fused;
  Tensors twin;
  for (const uint64_t seed : {1, 2, 3}) {
    fused.push_back(variable(fixed_values(shape, seed, DType::bf16)));
    twin.push_back(variable(fixed_values(shape, seed)));
  }
  const Tensor y = attend(fused, 1);
  const Tensor probabilities = softmax(matmul(by_head(twin[0]), transpose(by_head(twin[1]))) / 8) * kept / 0.75;
  const Tensor expected = transpose(matmul(probabilities, by_head(twin[2])), 1, 2);
  backward({y, expected}, Tensors(2, fixed_values(shape, 4)));
  EXPECT_TRUE(agrees(y, expected, op_tolerance(DType::bf16)));
  for (size_t i = 0; i < fused.size(); ++i) {
    EXPECT_TRUE(agrees(gradient(fused[i]), gradient(twin[i]), op_tolerance(DType::bf16))) << "input " << i;
  }
}

}  // namespace
}  // namespace quern::testing
