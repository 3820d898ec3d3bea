#pragma once

#include <quern/nn/parameter.h>

namespace quern::nn {

/// A trained change of low rank to a projection, whose weight acts as if alpha / rank times b a were added to it.
struct Adapter {
  Parameter a;               ///< [rank, in]
  Parameter b;               ///< [out, rank]
  int64_t first_column = 0;  ///< of this projection, in a result that several share
};

/// The adapters of projections that read one input.
struct Adapters {
  std::vector<Adapter> parts;
  double alpha = 1;
  double dropout = 0;  ///< of the input, with one mask for all parts

  /// Adds their products with x to the projections' result `y`, in place: nothing else may have used y.
  Tensor add_to(const Tensor& y, const Tensor& x) const;
};

}  // namespace quern::nn
