// The expert MLP, against its twin that runs every expert on every token.
#include <algorithm>
#include <cmath>

#include <quern/autograd/experts.h>
#include <quern/autograd/tape.h>
#include <quern/core/graph.h>

#include "op_case.h"

namespace quern::testing {
namespace {

/// Expert after expert from `first` on: gate, up, down.
ExpertWeights experts_in(const Tensors& tensors, size_t first) {
  ExpertWeights experts;
  for (size_t i = first; i < tensors.size(); i += 3) {
    experts.gate.push_back(tensors[i]);
    experts.up.push_back(tensors[i + 1]);
    experts.down.push_back(tensors[i + 2]);
  }
  return experts;
}

Tensor twin(const Tensor& x, const Tensor& chosen, const Tensor& weights, const ExpertWeights& experts) {
  const Tensor ids = cast(chosen, DType::f32);
  Tensor y = x * 0;
  for (size_t e = 0; e < experts.gate.size(); ++e) {
    const Tensor share = sum(weights * equal(ids, ids * 0 + static_cast<double>(e)), 1, true);
    const Tensor activation = silu(matmul(x, transpose(experts.gate[e]))) * matmul(x, transpose(experts.up[e]));
    y = y + share * matmul(activation, transpose(experts.down[e]));
  }
  return y;
}

/// Some choices are of no expert, some repeat, and the last expert is idle.
OpCase separate_experts(const char* name, int64_t tokens, int64_t k, int32_t count, const Shape& gate,
                        Gradient gradient) {
  std::vector<Input> inputs{{{tokens, gate[1]}}, {{tokens, k}}};
  const Distribution small{.spread = 1 / std::sqrt(static_cast<float>(gate[1]))};
  for (int e = 0; e < count; ++e) inputs.insert(inputs.end(), {{gate, small}, {gate, small}, {{gate[1], gate[0]}}});
  const auto chosen = [=] { return fixed_ids({tokens, k}, -1, count - 1); };
  return {name, inputs, [=](const Tensors& t) { return expert_mlp(t[0], chosen(), t[1], experts_in(t, 2)); },
          [=](const Tensors& t) { return twin(t[0], chosen(), t[1], experts_in(t, 2)); }, gradient};
}

INSTANTIATE_TEST_SUITE_P(Experts, OpTest,
                         ::testing::Values(separate_experts("odd", 11, 2, 4, {5, 7}, Gradient::checked),
                                           separate_experts("aligned", 70, 5, 3, {16, 24}, Gradient::compared)),
                         OpTest::name);

struct Sizes {
  const char* name;
  int64_t tokens;
  int64_t k;
  int32_t experts;
  int64_t width;
  int64_t inner;
  bool gpu_only = false;  ///< too slow for the CPU
};

std::ostream& operator<<(std::ostream& out, const Sizes& sizes) { return out << sizes.name; }

/// Inputs, with the experts and their f32 gradients laid out as parameters are. Gradient buffers start unwritten.
class Layer {
 public:
  Layer(const Sizes& sizes, DType dtype, Device device) : device_(device) {
    x = variable(raw::cast(placed(random_values({sizes.tokens, sizes.width}, 1)), dtype));
    weights = variable(placed(random_values({sizes.tokens, sizes.k}, 2)));
    chosen = placed(random_ids({sizes.tokens, sizes.k}, 3, 0, sizes.experts));
    dy = raw::cast(placed(random_values(x.shape(), 4)), dtype);

    const int64_t size = sizes.width * sizes.inner;
    const int64_t spacing = round_up(size, 64);
    const Shape flat{spacing * 3 * sizes.experts};
    const Distribution small{.spread = 1 / std::sqrt(static_cast<float>(sizes.width))};
    const Tensor values = raw::cast(placed(random_values(flat, 5, small)), dtype);
    const Tensor gradients = Tensor::empty(flat, DType::f32, device);
    for (int64_t i = 0; i * spacing < flat[0]; ++i) {
      const auto part = [&](const Tensor& whole) {
        return raw::reshape(raw::slice(whole, 0, i * spacing, i * spacing + size),
                            {i % 3 == 2 ? sizes.width : sizes.inner, -1});
      };
      matrices.push_back(part(values).with_origin({.slot = GradientSlot::of_leaf(part(gradients))}));
    }
  }

  Tensor placed(const Tensor& values) const { return raw::move_to(values, device_); }

  void choose(const std::function<int32_t(int64_t token, int32_t id)>& change) {
    std::vector<int32_t> ids = chosen.ints();
    for (int64_t i = 0; i < std::ssize(ids); ++i) ids[i] = change(i / chosen.size(1), ids[i]);
    raw::copy(Tensor::from_ints(ids, chosen.shape(), device_), chosen);
  }

  /// The output, and the gradients of x, the weights and each matrix.
  Tensors run(int calls = 1, int64_t max_rows = 0) const {
    return differentiate(calls, [&] { return expert_mlp(x, chosen, weights, experts_in(matrices, 0), max_rows); });
  }
  Tensors run_twin() const {
    return differentiate(1, [&] { return twin(x, chosen, weights, experts_in(matrices, 0)); });
  }

  Tensor x;
  Tensor weights;
  Tensor chosen;
  Tensor dy;
  Tensors matrices;

 private:
  Tensors differentiate(int calls, const std::function<Tensor()>& op) const {
    Tensors results(1);
    for (int call = 0; call < calls; ++call) {
      const Tensor y = op();
      backward({y}, {dy});
      results[0] = detach(y);
    }
    Tensors leaves{x, weights};
    leaves.append_range(matrices);
    for (const Tensor& leaf : leaves) {
      results.push_back(wants_gradient(leaf) ? gradient(leaf) / calls : Tensor());
      if (wants_gradient(leaf)) clear_gradient(leaf);
    }
    return results;
  }

  Device device_;
};

constexpr size_t first_matrix = 3;  ///< among the results

void expect_identical(const Tensors& actual, const Tensors& expected) {
  for (size_t i = 0; i < actual.size(); ++i) {
    if (actual[i]) {
      EXPECT_TRUE(identical(actual[i], expected[i])) << "in result " << i;
    }
  }
}

class ExpertMlp : public StressedTest, public ::testing::WithParamInterface<Sizes> {
 protected:
  void SetUp() override {
    StressedTest::SetUp();
    if (GetParam().gpu_only && !on_gpu()) GTEST_SKIP() << "needs --device=cuda";
  }

  /// On the default device, once and accumulating, against the twin in f32 on the CPU.
  static void expect_twin(const std::function<int32_t(int64_t, int32_t)>& change) {
    Layer reference(GetParam(), DType::f32, Device::cpu);
    reference.choose(change);
    const Tensors expected = reference.run_twin();
    for (const DType dtype : {DType::f32, DType::bf16}) {
      Layer layer(GetParam(), dtype, default_device());
      layer.choose(change);
      for (const int calls : {1, 2}) {
        const Tensors actual = layer.run(calls);
        for (size_t i = 0; i < expected.size(); ++i) {
          SCOPED_TRACE(fmt::format("result {} of {} calls in {}", i, calls, dtype));
          EXPECT_TRUE(is_zero(expected[i]) ? ::testing::AssertionResult(is_zero(actual[i]))
                                           : agrees(actual[i], expected[i], op_tolerance(dtype)));
        }
      }
    }
  }

  static Layer bf16_layer() { return {GetParam(), DType::bf16, default_device()}; }
};

TEST_P(ExpertMlp, MatchesItsTwin) {
  expect_twin([](int64_t, int32_t id) { return id; });
}

TEST_P(ExpertMlp, GivesIdleExpertsExactlyZero) {
  expect_twin([](int64_t, int32_t id) { return id % 2 == 0 ? -1 : id; });
}

TEST_P(ExpertMlp, TakesEveryTokenToOneExpert) {
  expect_twin([](int64_t, int32_t) { return 0; });
}

TEST_P(ExpertMlp, CompletesWithNoTokenAtAll) {
  expect_twin([](int64_t, int32_t) { return -1; });
}

TEST_P(ExpertMlp, IsUnchangedByRoomAndByGarbageInPadding) {
  const Layer plain = bf16_layer();
  const Tensors expected = plain.run();

  // A row of NaN with no expert follows each token.
  const auto pad = [&](const Tensor& x, double value) {
    const Tensor pairs = Tensor::full({x.size(0), 2, x.size(1)}, value, x.dtype(), x.device());
    raw::copy(raw::reshape(x, {x.size(0), 1, -1}), raw::slice(pairs, 1, 0, 1));
    return raw::as_rows(pairs);
  };
  Layer padded = bf16_layer();
  padded.x = variable(pad(plain.x, NAN));
  padded.weights = variable(pad(plain.weights, NAN));
  padded.dy = pad(plain.dy, NAN);
  padded.chosen = pad(plain.chosen, -1);
  Tensors wanted = expected;
  for (size_t i = 0; i < first_matrix; ++i) wanted[i] = pad(expected[i], 0);
  for (const int64_t max_rows : {int64_t{0}, plain.chosen.numel(), plain.chosen.numel() + 3}) {
    expect_identical(padded.run(1, max_rows), wanted);
  }
}

TEST_P(ExpertMlp, IgnoresThePairsPastMaxRows) {
  Layer layer = bf16_layer();
  const int64_t room = layer.chosen.numel() / 2 + 1;
  const Tensors actual = layer.run(1, room);

  const std::vector<int32_t> ids = layer.chosen.ints();
  std::vector<int32_t> sorted = ids;
  std::ranges::sort(sorted);
  std::vector<int64_t> left(GetParam().experts);
  for (int64_t row = 0; row < room; ++row) ++left[sorted[row]];
  layer.choose([&](int64_t, int32_t id) { return left[id]-- > 0 ? id : -1; });
  expect_identical(actual, layer.run());
}

TEST_P(ExpertMlp, FollowsNewChoicesInAGraph) {
  Layer layer = bf16_layer();
  Tensors replayed;
  const Graph graph(default_device(), [&] { replayed = layer.run(); });
  for (const int32_t busy : {GetParam().experts, 2, 1}) {
    layer.choose([&](int64_t token, int32_t id) { return static_cast<int32_t>((token + id) % busy); });
    graph.replay();
    expect_identical(replayed, layer.run());
  }
}

TEST_P(ExpertMlp, GivesTheOthersTheSameGradientsWhenSomeInputsAreFrozen) {
  Layer layer = bf16_layer();
  const Tensors expected = layer.run();
  for (Tensor* frozen : {&layer.x, &layer.matrices[1], &layer.matrices[5]}) *frozen = detach(*frozen);
  expect_identical(layer.run(), expected);

  Layer routed = bf16_layer();
  routed.weights = detach(routed.weights);
  for (Tensor& matrix : routed.matrices) matrix = detach(matrix);
  expect_identical(routed.run(), expected);
}

// Aligned sizes take Hopper's kernel in bf16. With `many_tiles` its blocks each take several tiles, across groups.
INSTANTIATE_TEST_SUITE_P(Sizes, ExpertMlp,
                         ::testing::Values(Sizes{"odd", 131, 3, 5, 67, 35}, Sizes{"aligned", 150, 2, 4, 72, 40},
                                           Sizes{"many_tiles", 300, 4, 40, 264, 136},
                                           Sizes{"realistic", 1500, 4, 8, 1024, 256, true}),
                         [](const auto& test) { return test.param.name; });

using ExpertMemory = StressedTest;

TEST_F(ExpertMemory, EvenlySpacedExpertsAndTheirGradientsAreNotCopied) {
  const Sizes sizes{"", 1, 2, 16, 512, 512};
  const Layer layer(sizes, DType::bf16, default_device());
  const int64_t before = memory_stats().used;
  reset_peak_memory();
  backward({expert_mlp(layer.x, layer.chosen, layer.weights, experts_in(layer.matrices, 0))}, {layer.dy});
  const int64_t all_downs = sizes.experts * sizes.width * sizes.inner * size_of(DType::bf16);
  EXPECT_LT(memory_stats().peak - before, all_downs);
  EXPECT_EQ(memory_stats().used, before);
}

using ExpertErrors = StressedTest;

TEST_F(ExpertErrors, NameWhatDoesNotFit) {
  Layer layer({"", 4, 2, 3, 8, 8}, DType::f32, default_device());
  const auto call = [&](const Tensor& x, const ExpertWeights& experts) {
    return [&, x, experts] { expert_mlp(x, layer.chosen, layer.weights, experts).values(); };
  };
  ExpertWeights experts = experts_in(layer.matrices, 0);
  EXPECT_TRUE(fails_with("do not fit each other", call(slice(layer.x, 0, 0, 3), experts)));
  EXPECT_TRUE(fails_with("does not fit the gate", call(slice(layer.x, 1, 0, 7), experts)));
  EXPECT_TRUE(fails_with("0 gates", call(layer.x, {})));
  layer.choose([](int64_t token, int32_t id) { return token == 2 ? 3 : id; });
  EXPECT_TRUE(fails_with("expert_mlp: index 3 is out of range", call(layer.x, experts)));
  experts.down[1] = slice(experts.down[1], 0, 0, 7);
  EXPECT_TRUE(fails_with("expert 1 has", call(layer.x, experts)));
}

}  // namespace
}  // namespace quern::testing
