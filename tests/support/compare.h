#pragma once

#include <functional>
#include <span>
#include <string_view>
#include <vector>

#include <gtest/gtest.h>

#include <quern/core/tensor.h>

namespace quern::testing {

double magnitude(std::span<const float> values);
std::vector<float> difference(std::vector<float> a, const std::vector<float>& b);
bool is_zero(const Tensor& x);

/// The norm of the difference is at most `tolerance` times that of `expected`, plus `slack`. NaN never passes.
::testing::AssertionResult close(std::span<const float> actual, std::span<const float> expected, double tolerance,
                                 double slack = 0);
/// Also compares the shapes.
::testing::AssertionResult close(const Tensor& actual, const Tensor& expected, double tolerance, double slack = 0);
/// The same shape, dtype and bits, and no NaN.
::testing::AssertionResult identical(const Tensor& actual, const Tensor& expected);

/// `action` throws a quern::Error whose message contains `text`.
::testing::AssertionResult fails_with(std::string_view text, const std::function<void()>& action);

}  // namespace quern::testing
