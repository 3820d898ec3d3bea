// Seeded inputs and rounding-aware comparisons for tests of kernels and ops.
#pragma once

#include <cmath>
#include <vector>

#include <gtest/gtest.h>

#include <quern/core/kernels/random.h>
#include <quern/core/raw.h>

#include "compare.h"

namespace quern::testing {

/// Relative error allowed to fp32 sums of thousands of terms taken in another order, and to the GPU's fast exp.
constexpr double f32_tolerance = 2e-5;
/// Twice the largest error of one rounding to bf16. Independent roundings add 0.002 each, in quadrature.
constexpr double bf16_tolerance = 0x1p-7;

constexpr double tolerance_of(DType dtype) {
  if (dtype == DType::i32) return 0;
  return dtype == DType::bf16 ? bf16_tolerance : f32_tolerance;
}

/// f32 on the CPU, rounded so that bf16 holds the same values.
inline Tensor random_values(const Shape& shape, uint64_t seed, Distribution distribution = {.spread = 1}) {
  const Tensor x = Tensor::empty(shape, DType::f32, Device::cpu);
  kernels::sample(distribution, seed, 0, {}, x);
  return raw::cast(raw::cast(x, DType::bf16), DType::f32);
}

/// i32 on the CPU, in [low, high).
inline Tensor random_ids(const Shape& shape, uint64_t seed, int32_t low, int32_t high) {
  std::vector<int32_t> ids(shape.numel());
  for (size_t i = 0; i < ids.size(); ++i) ids[i] = low + static_cast<int32_t>(philox(seed, i)[0] % (high - low));
  return Tensor::from_ints(ids, shape, Device::cpu);
}

/// The same two, on the default device.
inline Tensor fixed_values(const Shape& shape, uint64_t seed, DType dtype = DType::f32) {
  return raw::cast(raw::move_to(random_values(shape, seed), default_device()), dtype);
}
inline Tensor fixed_ids(const Shape& shape, int32_t low, int32_t high, uint64_t seed = 1) {
  return raw::move_to(random_ids(shape, seed, low, high), default_device());
}

inline Tensor ones(const Shape& shape, DType dtype = DType::f32) { return Tensor::full(shape, 1, dtype); }

/// As `close`, and no single element is far off, which the norm of a large tensor would hide.
inline ::testing::AssertionResult agrees(const Tensor& actual, const Tensor& expected, double tolerance) {
  if (actual.shape() != expected.shape()) return close(actual, expected, tolerance);
  const std::vector<float> actual_values = actual.values();
  const std::vector<float> expected_values = expected.values();
  // Plain pointers, because tests are not optimised and some tensors have millions of elements.
  const float* got = actual_values.data();
  const float* want = expected_values.data();
  const int64_t count = expected.numel();
  double typical = 0;
  for (int64_t i = 0; i < count; ++i) typical += fabsf(want[i]) / static_cast<double>(count);
  double error = 0;
  double size = 0;
  for (int64_t i = 0; i < count; ++i) {
    const double off = fabsf(got[i] - want[i]);
    const bool near = off <= 8 * tolerance * (fabsf(want[i]) + typical);
    if (!near)
      return ::testing::AssertionFailure() << fmt::format("element {} of {} is {}, not {}", i, actual, got[i], want[i]);
    error += off * off;
    size += double{want[i]} * want[i];
  }
  if (error <= tolerance * tolerance * size) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << fmt::format("{} is off by {:.2e}, not {:.2e}", actual,
                                                      std::sqrt(error / size), tolerance);
}

/// Runs in stress mode, where memory that nothing wrote is NaN, and puts the settings back afterwards.
class StressedTest : public ::testing::Test {
 protected:
  void SetUp() override { settings().stress = true; }

  void TearDown() override {
    set_default_device(device_);
    synchronize(Device::cpu);
    synchronize(device_);
    settings() = settings_;
  }

  bool on_gpu() const { return device_ == Device::cuda; }

 private:
  Settings settings_ = settings();
  Device device_ = default_device();
};

}  // namespace quern::testing
