// Two projections with a unit between them, for a dense layer and for experts alike. Backward needs only the input and
// the first product: it finds the unit's value again, in the pass that gives its gradient.
#pragma once

#include <optional>

#include <quern/autograd/experts/grouping.h>
#include <quern/core/kernels/products.h>

namespace quern {

/// Tensors that have been checked to fit. x and the residual are in the weights' dtype.
struct FeedForward {
  Unit unit = Unit::swiglu;
  Tensor x;
  Tensor residual;
  Tensors up;  ///< with experts, one after another
  Tensors down;
  Tensor up_bias;  ///< only with GELU
  Tensor down_bias;
  bool stored_transposed = false;

  std::optional<Grouping> grouping;
  /// f32 [tokens, k]. They scale the down projection's input and not its output, so that their gradient is a dot
  /// product of narrow rows.
  Tensor routing_weights;

  Tensor record(const char* op) const;
};

}  // namespace quern
