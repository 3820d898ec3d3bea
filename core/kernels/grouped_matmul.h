// A matrix product for each group of rows, summed in fp32. Group g has the rows from starts[g] up to starts[g + 1],
// which only the device reads; it may have none. Rows of no group are neither read nor written.
// a and b are of one dtype, and matrices that hold the rows are contiguous.
#pragma once

#include <quern/core/kernel.h>

namespace quern {

/// y[group g, :] = a[group g, :] b[g], all of one dtype. b[groups, k, n] holds dense matrices, row-major or
/// column-major, at any spacing.
QUERN_KERNEL(grouped_matmul, In a, In b, In starts, Out y)

/// y[g] = transpose(a[group g, :]) b[group g, :], plus its old value if `accumulate`. y[groups, m, n] is f32, and holds
/// dense row-major matrices at any spacing.
QUERN_KERNEL(grouped_outer_product, In a, In b, In starts, bool accumulate, Out y)

}  // namespace quern
