// Rotary position embedding over packed projections, with Qwen3's per-head RMS norm fused in.
#pragma once

#include <quern/core/kernel.h>

namespace quern {

struct RopeSpec {
  static constexpr int64_t max_head_dim = 512;

  int64_t query_heads = 0;
  int64_t key_heads = 0;
  float eps = 1e-6F;  ///< of the norm
};

/// x and y are contiguous [batch, seq, heads, head_dim]: query heads, key heads, and then any that are only copied.
/// Element i of a head turns with element i + head_dim / 2. `table` is f32 [seq, head_dim]: the cosines of each
/// position's angles, then the sines. The norm's weights, [head_dim] in x's dtype, are both present or both absent.
QUERN_KERNEL(rope, RopeSpec spec, In x, In table, In query_weight, In key_weight, Out y)
/// x is present only with the weights. `sums`, optional, is f32 [2, head_dim], and is set to the weights' gradients.
QUERN_KERNEL(rope_backward, RopeSpec spec, In x, In table, In query_weight, In key_weight, In dy, Out dx, Out sums)

}  // namespace quern
