// Reductions over contiguous tensors. The order of summation depends on the shape alone.
#pragma once

#include <quern/core/kernel.h>

namespace quern {

/// y[outer, inner] = the sum of x[outer, :, inner], added to y if `accumulate`. Each is f32 or bf16.
QUERN_KERNEL(sum, In x, Out y, bool accumulate)
/// total, one f32, is added to or set to the sum of squares of f32 x.
QUERN_KERNEL(sum_squares, In x, Out total, bool accumulate)
/// index[row], i32, is the first position of the largest of x[row, :]. NaN counts as largest.
QUERN_KERNEL(argmax, In x, Out index)

}  // namespace quern
