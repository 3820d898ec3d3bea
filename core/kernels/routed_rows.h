// Work on the rows that `sort_into_groups` gave out, with its `places` and `sources`. Tensors are contiguous, and
// those that hold rows share a floating dtype. What a row with no source holds never reaches a result.
#pragma once

#include <quern/core/kernel.h>
#include <quern/core/kernels/functors.h>

namespace quern {

/// rows[places[t, j], :] = x[t, :].
QUERN_KERNEL(spread_rows, In x, In places, Out rows)
/// Zeroes the rows that have no source.
QUERN_KERNEL(clear_padding, In sources, Out rows)
/// x[t, :] = the f32 sum of rows[places[t, j], :] in order of j, plus the addend, which may be absent or x itself.
QUERN_KERNEL(collect_rows, In rows, In places, In addend, Out x)

/// y[i, :] = weights[sources[i]] * swiglu(hidden[i, :]), with f32 weights.
QUERN_KERNEL(weighted_swiglu, In hidden, In weights, In sources, Out y)
/// Replaces `hidden` with its gradient, and `dy` with y. Sets the elements of `dweights`, if present, that have a row.
QUERN_KERNEL(weighted_swiglu_backward, Out hidden, In weights, In sources, Out dy, Out dweights)

/// One element of `weighted_swiglu`.
struct WeightedSwiglu {
  float gate = 0;
  float up = 0;
  float weight = 0;

  QUERN_PORTABLE float unweighted() const { return fn::Silu{}(gate)*up; }
  QUERN_PORTABLE float value() const { return weight * unweighted(); }
  QUERN_PORTABLE float dgate(float dy) const { return weight * dy * up * fn::Silu::slope(gate); }
  QUERN_PORTABLE float dup(float dy) const { return weight * dy * fn::Silu{}(gate); }
};

}  // namespace quern
