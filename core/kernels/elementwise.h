// Operands have the output's shape, with any strides (0 broadcasts) and each its own dtype. The maths is in fp32.
// An input may be the output itself.
#pragma once

#include <quern/core/kernel.h>
#include <quern/core/kernels/functors.h>

namespace quern {

QUERN_KERNEL(unary, fn::Unary op, In x, Out y)
QUERN_KERNEL(unary_backward, fn::Unary op, In x, In dy, Out dx)
QUERN_KERNEL(binary, fn::Binary op, In a, In b, Out y)
QUERN_KERNEL(ternary, fn::Ternary op, In a, In b, In c, Out y)

/// These two are exact for every i32. Conversion from floating point to i32 truncates.
QUERN_KERNEL(copy, In x, Out y)
QUERN_KERNEL(fill, double value, Out y)
/// y[i] = i, for contiguous i32.
QUERN_KERNEL(iota, Out y)

}  // namespace quern
