#pragma once

#include <quern/core/kernel.h>

namespace quern {

/// y[batch, m, n] = a[batch, m, k] b[batch, k, n] + bias[n] + addend[batch, m, n], summed in fp32.
///
/// Each matrix of a and b is row-major or column-major, with any leading dimension; their batch stride may be 0.
/// Those of y and addend are row-major, with any leading dimension. The stride of a dimension of size 1 is arbitrary.
/// a and b share a dtype; y has that or f32; bias and addend have y's. Both are optional, and addend may be y itself.
QUERN_KERNEL(matmul, In a, In b, In bias, In addend, Out y)

}  // namespace quern
