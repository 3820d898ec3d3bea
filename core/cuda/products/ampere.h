// The products of all groups on the bf16 tensor cores of any GPU from Ampere on.
#pragma once

#include <quern/core/kernels/products.h>

namespace quern::cuda::ampere {

/// As `multiply_groups_portably`. It returns false, having launched nothing, if this GPU or these dtypes, layouts or
/// alignments have no kernel.
bool multiply_groups(const Factors<In>& factors, bool accumulate, const Out& y);

}  // namespace quern::cuda::ampere
