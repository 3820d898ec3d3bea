// Tensors are contiguous and indices are i32. An index out of range is an error, and touches no memory.
#pragma once

#include <quern/core/kernel.h>

namespace quern {

/// y[i, :] = table[ids[i], :], in any one dtype.
QUERN_KERNEL(take_rows, In table, In ids, Out y)
/// table[ids[i], :] += x[i, :]. The table is f32.
QUERN_KERNEL(add_rows, In x, In ids, Out table)

/// y[row, j] = x[row, index[row, j]], in any one dtype.
QUERN_KERNEL(gather, In x, In index, Out y)
/// y[row, index[row, j]] += x[row, j], in order of j. y is f32.
QUERN_KERNEL(scatter_add, In x, In index, Out y)

}  // namespace quern
