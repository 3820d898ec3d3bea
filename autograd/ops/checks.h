#pragma once

#include <quern/core/tensor.h>

namespace quern {

inline void require_present(const char* op, const Tensor& x) {
  require(static_cast<bool>(x), "{} needs a tensor, not an absent one", op);
}

inline void require_dimension(const char* op, const Tensor& x, int dim) {
  require(dim >= -x.rank() && dim < x.rank(), "{}: {} has no dimension {}", op, x, dim);
}

inline void require_floating(const char* op, const Tensor& x) {
  require(x && is_floating(x.dtype()), "{} needs a floating-point tensor, not {}", op, x);
}

inline void require_indices(const char* op, const Tensor& x) {
  require(x && x.dtype() == DType::i32, "{} needs i32 indices, not {}", op, x);
}

/// Those of `others` that are absent are on every device.
inline void require_same_device(const char* op, const Tensor& x, const Tensors& others) {
  for (const Tensor& other : others) {
    if (other && other.device() != x.device())
      fail("{}: {} is on {}, but {} on {}", op, x, x.device(), other, other.device());
  }
}

/// The dtype in which an op on both works.
inline DType common_dtype(const char* op, const Tensor& a, const Tensor& b) {
  require_floating(op, a);
  require_floating(op, b);
  require_same_device(op, a, {b});
  return a.dtype() == b.dtype() ? a.dtype() : DType::f32;
}

}  // namespace quern
