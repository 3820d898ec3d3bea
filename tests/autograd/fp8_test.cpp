#include <algorithm>
#include <cmath>

#include <quern/autograd/experts.h>
#include <quern/autograd/products/precision.h>
#include <quern/autograd/tape.h>
#include <quern/core/kernels/products.h>
#include <quern/core/trace.h>

#include "op_case.h"

namespace quern::testing {
namespace {

void advance(const Tensor& scales) {
  kernels::advance_scales(Tensor::full({1}, 1, DType::i32, scales.device()), scales);
}

/// x in FP8, scaled as it would be in the step after one like it.
Factor quantized(const Tensor& values, Role role, Device device) {
  const Tensor x = raw::cast(raw::move_to(values, device), DType::bf16);
  const Tensor scales = Tensor::zeros({1, roles, 4}, DType::f32, device);
  Fp8Weights all{
      .by_storage = {{x.storage().get(), std::make_shared<Fp8Weight>(Fp8Weight{x.shape(), raw::as_rows(scales)})}}};
  const Override fp8(current_pass().economy.fp8, &all);
  Precision(x).prepare(role, x, {true, true});
  advance(scales);
  all.calibrating = false;
  return Precision(x).prepare(role, x, {true, true});
}

/// By a product with the identity, which FP8 holds exactly.
Tensor decoded(const Factor& x, int64_t rows) {
  const int64_t width = x.rows.size(1);
  const Tensor numbers = cast(arange(width, Device::cpu), DType::f32);
  const Tensor y = Tensor::empty({rows, width}, DType::f32, x.rows.device());
  multiply(x, quantized(equal(unsqueeze(numbers, 1), numbers), Role::weight, y.device()), y);
  return y;
}

using Fp8 = StressedTest;

TEST_F(Fp8, RoundsToTheNearestWithTiesToEven) {
  const auto rounded = [](Role role, std::vector<float> values) {
    const auto count = std::ssize(values);
    values.resize(16);
    return raw::slice(decoded(quantized(Tensor::from(values, {1, 16}), role, default_device()), 1), 1, 0, count)
        .values();
  };
  // The largest sets the factor to 1. The last ones are subnormal.
  EXPECT_EQ(rounded(Role::input, {240, 17, 19, -21.5, 0, 0x1p-9, 0x1p-10, 0x3p-10}),
            (std::vector<float>{240, 16, 20, -22, 0, 0x1p-9, 0, 0x1p-8}));
  EXPECT_EQ(rounded(Role::gradient, {1024, 9, 11, -13.5, 0x1p-16, 0x1p-17}),
            (std::vector<float>{1024, 8, 12, -14, 0x1p-16, 0}));
}

TEST_F(Fp8, ScalesStayFiniteAndZerosStayZeroAtAnyMagnitude) {
  for (const float largest : {0.F, 1e-40F, 1e-37F, 1e38F}) {
    std::vector<float> values(16);
    values[3] = largest;
    const Factor x = quantized(Tensor::from(values, {1, 16}), Role::input, default_device());
    const std::vector<float> scale = x.scale.values();
    EXPECT_TRUE(std::isnormal(scale[0]) && scale[0] * scale[1] == 1) << largest;
    std::vector<float> result = decoded(x, 1).values();
    EXPECT_TRUE(std::isfinite(std::exchange(result[3], 0))) << largest;
    EXPECT_EQ(result, std::vector<float>(16)) << largest;
  }
}

TEST_F(Fp8, BothCopiesHoldTheSameValuesAndZerosAroundThem) {
  const Tensor values = random_values({133, 208}, 1);
  for (const Role role : {Role::input, Role::gradient}) {
    const Factor x = quantized(values, role, default_device());
    const Tensor rows = decoded(x, 144);
    EXPECT_TRUE(close(rows, transpose(decoded(transposed(x), 208)), 0));
    EXPECT_TRUE(close(slice(rows, 0, 0, 133), values, role == Role::input ? 0x1p-5 : 0x1p-4));
    EXPECT_EQ(sum(abs(slice(rows, 0, 133, 144))).item(), 0);
    EXPECT_TRUE(close(rows, decoded(quantized(values, role, Device::cpu), 144), 0));
  }
}

TEST_F(Fp8, LongSumsLoseLittleInTheTensorCores) {
  if (!on_gpu()) GTEST_SKIP() << "needs --device=cuda";
  for (const int64_t terms : {2048, 16384, 65536}) {
    const auto product = [&](Device device) {
      const Tensor y = Tensor::empty({64, 64}, DType::f32, device);
      multiply(quantized(random_values({64, terms}, 1), Role::gradient, device),
               quantized(random_values({64, terms}, 2), Role::input, device), y);
      return y;
    };
    EXPECT_TRUE(close(product(Device::cuda), product(Device::cpu), 0x1p-6)) << terms;  // a quarter of e5m2's rounding
  }
}

/// The inputs are x, and then the weights and biases.
struct Fp8Case {
  const char* name;
  std::vector<Shape> inputs;
  Op op;
};

std::ostream& operator<<(std::ostream& out, const Fp8Case& test) { return out << test.name; }

/// The output and each gradient, in the step after calibration.
Tensors differentiate(const Fp8Case& test, Device device, bool in_fp8, bool recompute_hidden = false) {
  const Tensor scales = Tensor::zeros({std::ssize(test.inputs), roles, 4}, DType::f32, device);
  Fp8Weights all;
  Tensors inputs;
  for (int64_t i = 0; const Shape& shape : test.inputs) {
    const Tensor values = raw::move_to(random_values(shape, i, {.spread = i == 0 ? 3 : 0.03F}), device);
    const Tensor x = raw::cast(values, in_fp8 ? DType::bf16 : DType::f32);
    inputs.push_back(x.with_origin({.slot = GradientSlot::of_leaf(raw::empty_like(values))}));
    all.by_storage[x.storage().get()] =
        std::make_shared<Fp8Weight>(Fp8Weight{shape, raw::as_rows(raw::slice(scales, 0, i, i + 1))});
    ++i;
  }
  const Override economy(current_pass().economy, {in_fp8 ? &all : nullptr, recompute_hidden});
  Tensors results;
  for (const bool calibrating : {true, false}) {
    all.calibrating = calibrating;
    const Tensor y = test.op(inputs);
    backward({y}, {raw::cast(raw::move_to(random_values(y.shape(), 99, {.spread = 1e-6F}), device), y.dtype())});
    results = {cast(detach(y), DType::f32)};
    for (const Tensor& input : inputs) results.push_back(input.origin().slot->take());
    advance(scales);
  }
  return results;
}

class Fp8Op : public StressedTest, public ::testing::WithParamInterface<Fp8Case> {};

TEST_P(Fp8Op, DiffersFromF32ByItsRoundingAlone) {
  // A rounding to e4m3 adds 0.027 and one to e5m2 0.053, in quadrature; the longest chain has six and two.
  const Tensors actual = differentiate(GetParam(), default_device(), true);
  const Tensors expected = differentiate(GetParam(), Device::cpu, false);
  for (size_t i = 0; i < expected.size(); ++i) EXPECT_TRUE(agrees(actual[i], expected[i], 0.12)) << "result " << i;
  EXPECT_FALSE(close(actual[1], expected[1], op_tolerance(DType::bf16))) << "it has run in bf16";
}

TEST_P(Fp8Op, IsUnchangedByRecomputingHiddenValues) {
  settings().deterministic = true;
  for (const bool in_fp8 : {false, true}) {
    const Tensors actual = differentiate(GetParam(), default_device(), in_fp8, true);
    const Tensors expected = differentiate(GetParam(), default_device(), in_fp8);
    for (size_t i = 0; i < expected.size(); ++i) EXPECT_TRUE(identical(actual[i], expected[i])) << "result " << i;
  }
}

TEST_F(Fp8, ANormsCopiesSaveAPassUnlessItsResultIsChanged) {
  const auto conversions = [](const std::function<Tensor(const Tensor&)>& change) {
    const auto op = [&](const Tensors& t) { return linear(change(rms_norm(t[0], t[2], 1e-5, t[1])), t[1]); };
    const Trace trace;
    differentiate({"", {{40, 48}, {32, 48}, {48}}, op}, default_device(), true);
    return std::ranges::count(trace.events(), "quantize", &TraceEvent::name);
  };
  const auto in_place = [](const Tensor& y) {
    raw::fill(y, 1);
    return y;
  };
  const auto unchanged = conversions([](const Tensor& y) { return y; });
  EXPECT_EQ(conversions([](const Tensor& y) { return y * 2; }), unchanged + 1);
  EXPECT_EQ(conversions(in_place), unchanged + 1);
}

Tensor ids_like(const Tensor& x, const Shape& shape, int32_t limit) {
  return raw::move_to(random_ids(shape, 1, -1, limit), x.device());
}

Tensor three_experts(const Tensors& t) {
  const Tensor weights = sigmoid(slice(t[0], 1, 0, 2) / 16);
  return expert_mlp(t[0], ids_like(t[0], weights.shape(), 3), weights,
                    {{t[1], t[4], t[7]}, {t[2], t[5], t[8]}, {t[3], t[6], t[9]}});
}

std::vector<Fp8Case> cases() {
  using X = const Tensors&;
  const Shape x{301, 144};
  const Shape up{208, 144};
  const Shape down{144, 208};
  return {
      {"joint_linear",
       {x, up, {32, 144}, {208}, {32}},
       [](X t) { return joint_linear(t[0], {t[1], t[2]}, {t[3], t[4]}); }},
      {"transposed", {x, down, {301, 208}}, [](X t) { return linear(t[0], t[1], {}, {t[2], true}); }},
      {"swiglu_mlp", {x, up, up, down, x}, [](X t) { return swiglu_mlp(t[0], t[1], t[2], t[3], t[4]); }},
      {"gelu_mlp",
       {x, down, {208}, up, {144}},
       [](X t) { return gelu_mlp(t[0], t[1], t[2], t[3], t[4], {.transposed = true}); }},
      {"rms_norm_first", {x, up, {144}}, [](X t) { return linear(rms_norm(t[0], t[2], 1e-5, t[1]), t[1]); }},
      {"layer_norm_first",
       {{45, 1168}, {208, 1168}, {1168}, {1168}},
       [](X t) { return linear(layer_norm(t[0], t[2], t[3], 1e-5, t[1]), t[1]); }},
      {"experts", {x, up, up, down, up, up, down, up, up, down}, three_experts},
      {"odd_head",
       {x, {203, 144}},
       [](X t) { return linear_cross_entropy(t[0], t[1], ids_like(t[0], {301}, 203), 120); }},
  };
}

INSTANTIATE_TEST_SUITE_P(Products, Fp8Op, ::testing::ValuesIn(cases()),
                         [](const auto& test) { return test.param.name; });

}  // namespace
}  // namespace quern::testing
