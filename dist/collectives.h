// Differentiable ops over all ranks, for statistics or for a loss that spans their samples. The gradients are those of
// the sum of the ranks' losses. The hosts first check that all make the same call, from the same module.
#pragma once

#include <quern/core/tensor.h>
#include <quern/dist/world.h>

namespace quern::dist {

/// The sum of every rank's `x`.
Tensor all_reduce(const World& world, const Tensor& x);
/// Every rank's `x`, joined along dimension 0 in the order of the ranks.
Tensor all_gather(const World& world, const Tensor& x);

}  // namespace quern::dist
