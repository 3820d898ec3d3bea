#pragma once

#include <functional>

#include <quern/core/tensor.h>

namespace quern {

struct GradcheckOptions {
  double step = 1e-2;         ///< the function must be smooth within twice this of the inputs
  double tolerance = 2e-3;    ///< for the norm of an input's error, relative to that of its gradient
  int64_t max_elements = 64;  ///< a larger input is checked at this many positions, evenly spread
};

/// Compares the backward of `function` with fourth-order finite differences, for every f32 input, and throws an Error
/// that names the input and the worst element if they disagree. Every call of `function` sees the same random draws.
/// Backward runs twice: also with a `dy` that is not contiguous.
void check_gradients(const std::function<Tensor(const Tensors&)>& function, const Tensors& inputs,
                     const GradcheckOptions& options = {});

}  // namespace quern
