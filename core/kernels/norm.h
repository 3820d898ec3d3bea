// RMS norm and layer norm over the rows of contiguous [rows, width] tensors, which share a dtype with the weights.
#pragma once

#include <quern/core/kernels/operand.h>

namespace quern {

struct NormSpec {
  static constexpr int64_t max_width = 32768;

  float eps = 1e-5F;
  bool center = false;  ///< subtract the mean: layer norm
};

/// The bias is optional. Row statistics are not kept: backward has the row in hand and finds them again.
QUERN_KERNEL(norm, NormSpec spec, In x, In weight, In bias, Out y)
/// `norm`, and then `quantize` of y. The width is a multiple of `fp8_alignment`.
QUERN_KERNEL(norm_to_fp8, NormSpec spec, In x, In weight, In bias, Out y, Operand<Out> copies)
/// dx includes `addend`, the gradient that x already has. `sums` is f32 [1 or 2, width]: it is set to the weight's
/// gradient, and then the bias's. Both are optional.
QUERN_KERNEL(norm_backward, NormSpec spec, In x, In weight, In dy, In addend, Out dx, Out sums)

}  // namespace quern
