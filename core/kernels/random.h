#pragma once

#include <quern/core/kernel.h>
#include <quern/core/kernels/philox.h>

namespace quern {

/// y[i] = distribution.sample(key, offset + i, step), for contiguous f32. `step` is one i32, 0 if absent.
QUERN_KERNEL(sample, Distribution distribution, uint64_t key, int64_t offset, In step, Out y)

/// y = x * mask + addend, contiguous and of one dtype. The addend is optional.
QUERN_KERNEL(dropout, DropoutMask mask, In step, In x, In addend, Out y)

}  // namespace quern
