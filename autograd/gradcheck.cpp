#include <algorithm>
#include <cmath>
#include <limits>

#include <quern/autograd/gradcheck.h>
#include <quern/autograd/random.h>
#include <quern/autograd/tape.h>
#include <quern/core/raw.h>

namespace quern {
namespace {

using Function = std::function<Tensor(const Tensors&)>;

Tensor call_afresh(const Function& function, const Tensors& inputs, bool records) {
  Pass pass{.records = records};
  const PassScope scope(pass);
  return function(inputs);
}

struct Slope {
  double value = 0;
  double rounding = 0;  ///< how much of it the rounding of the f32 outputs can explain
};

/// The derivative of (output . direction) by one element of one input.
Slope measure_slope(const Function& function, Tensors inputs, size_t input, size_t element,
                    const std::vector<float>& direction, double step) {
  const Tensor original = inputs[input];
  std::vector<float> values = original.values();
  const double center = values[element];
  const auto moved_by = [&](int steps) {
    values[element] = static_cast<float>(center + steps * step);
    inputs[input] = Tensor::from(values, original.shape(), original.device());
    return call_afresh(function, inputs, false).values();
  };
  const auto far_below = moved_by(-2);
  const auto below = moved_by(-1);
  const auto above = moved_by(1);
  const auto far_above = moved_by(2);

  double slope = 0;
  double moved_squares = 0;
  for (size_t i = 0; i < direction.size(); ++i) {
    if (far_above[i] == far_below[i] && above[i] == below[i]) continue;
    slope += direction[i] * (8 * (double{above[i]} - below[i]) - (double{far_above[i]} - far_below[i])) / (12 * step);
    moved_squares += std::pow(direction[i] * above[i], 2);
  }
  return {slope, std::sqrt(moved_squares) * std::numeric_limits<float>::epsilon() / step};
}

/// The gradients of `inputs`, empty where there is none, if `seed` gives that of the output.
std::vector<std::vector<float>> claimed_gradients(const Function& function, const Tensors& inputs,
                                                  const std::function<Tensor(const Tensor& output)>& seed) {
  Tensors variables;
  for (const Tensor& input : inputs)
    variables.push_back(input && input.dtype() == DType::f32 ? variable(input) : input);
  const Tensor output = call_afresh(function, variables, true);
  require(wants_gradient(output), "check_gradients: the function gives {}, which depends on no f32 input", output);
  backward({output}, {seed(output)});
  std::vector<std::vector<float>> all;
  for (const Tensor& x : variables) all.push_back(wants_gradient(x) ? gradient(x).values() : std::vector<float>());
  return all;
}

/// The same values, with a NaN after each.
Tensor with_gaps(const Tensor& x) {
  const Tensor pairs = Tensor::full({x.numel(), 2}, NAN, x.dtype(), x.device());
  const Tensor spread = raw::reshape(raw::slice(pairs, 1, 0, 1), x.shape());
  raw::copy(x, spread);
  return spread;
}

}  // namespace

void check_gradients(const Function& function, const Tensors& inputs, const GradcheckOptions& options) {
  require(options.step > 0 && options.max_elements > 0,
          "check_gradients: step, {}, and max_elements, {}, must be above 0", options.step, options.max_elements);
  for (const Tensor& input : inputs)
    require(!input || input.dtype() != DType::bf16, "check_gradients: finite differences need f32, not {}", input);
  Tensor seed;
  const auto from_dense = claimed_gradients(function, inputs, [&](const Tensor& output) {
    return seed = call_afresh([&](const Tensors&) { return randn(output.shape(), output.device()); }, {}, false);
  });
  const std::vector<float> direction = seed.values();
  const auto from_strided = claimed_gradients(function, inputs, [&](const Tensor&) { return with_gaps(seed); });

  for (size_t input = 0; input < inputs.size(); ++input) {
    const std::vector<float>& claimed = from_dense[input];
    const auto are_alike = [](float a, float b) { return std::isnan(a) == std::isnan(b); };
    require(std::ranges::equal(claimed, from_strided[input], are_alike),
            "check_gradients: the gradient of input {}, {}, is wrong where dy is not contiguous; heed its strides, or "
            "call raw::contiguous",
            input, inputs[input]);
    const size_t checked = std::min<size_t>(claimed.size(), options.max_elements);
    double error = 0;
    double size = 0;
    double rounding = 0;
    std::tuple<double, size_t, double> worst;
    for (size_t n = 0; n < checked; ++n) {
      const size_t element = n * (claimed.size() - 1) / std::max<size_t>(checked - 1, 1);
      const Slope slope = measure_slope(function, inputs, input, element, direction, options.step);
      error = std::hypot(error, claimed[element] - slope.value);
      size = std::hypot(size, slope.value);
      rounding = std::hypot(rounding, slope.rounding);
      worst = std::max(worst, {std::abs(claimed[element] - slope.value), element, slope.value});
    }
    const auto [gap, element, measured] = worst;
    if (error <= options.tolerance * size + rounding) continue;
    fail(
        "check_gradients: the gradient of input {}, {}, is off by {:.3g} in {:.3g}; at element {} backward gives "
        "{:.6g} and finite differences {:.6g}",
        input, inputs[input], error, size, element, claimed[element], measured);
  }
}

}  // namespace quern
