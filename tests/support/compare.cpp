#include <algorithm>
#include <cmath>

#include "compare.h"

namespace quern::testing {

using ::testing::AssertionFailure;
using ::testing::AssertionResult;
using ::testing::AssertionSuccess;

double magnitude(std::span<const float> values) {
  double sum = 0;
  for (const double value : values) sum += value * value;
  return std::sqrt(sum);
}

std::vector<float> difference(std::vector<float> a, const std::vector<float>& b) {
  std::ranges::transform(a, b, a.begin(), std::minus());
  return a;
}

bool is_zero(const Tensor& x) {
  return std::ranges::all_of(x.values(), [](float value) { return value == 0; });
}

AssertionResult close(std::span<const float> actual, std::span<const float> expected, double tolerance, double slack) {
  if (actual.size() != expected.size())
    return AssertionFailure() << actual.size() << " values, not " << expected.size();
  double error = 0;
  double size = 0;
  for (size_t i = 0; i < actual.size(); ++i) {
    error += std::pow(double{actual[i]} - expected[i], 2);
    size += std::pow(double{expected[i]}, 2);
  }
  if (std::isfinite(error) && std::sqrt(error) <= tolerance * std::sqrt(size) + slack) return AssertionSuccess();
  return AssertionFailure() << "off by " << std::sqrt(error) << " in " << std::sqrt(size) << ", with tolerance "
                            << tolerance;
}

AssertionResult close(const Tensor& actual, const Tensor& expected, double tolerance, double slack) {
  if (actual.shape() != expected.shape()) return AssertionFailure() << fmt::format("{}, not {}", actual, expected);
  return close(actual.values(), expected.values(), tolerance, slack);
}

AssertionResult identical(const Tensor& actual, const Tensor& expected) {
  if (actual.dtype() == expected.dtype() && actual.bytes() == expected.bytes()) return close(actual, expected, 0);
  return AssertionFailure() << fmt::format("{} differs from {}: ", actual, expected)
                            << close(actual, expected, 0).message();
}

AssertionResult fails_with(std::string_view text, const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    if (std::string_view(error.what()).contains(text)) return AssertionSuccess();
    return AssertionFailure() << "the message was: " << error.what();
  }
  return AssertionFailure() << "nothing was thrown";
}

}  // namespace quern::testing
