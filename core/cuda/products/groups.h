// The products of all groups on any GPU, in the one form that both kinds have.
#pragma once

#include <quern/core/kernels/products.h>

namespace quern::cuda {

/// As `product` with starts, or as `product_by_group` if y is a stack.
void multiply_groups_portably(const Factors<In>& factors, bool accumulate, const Out& y);

}  // namespace quern::cuda
