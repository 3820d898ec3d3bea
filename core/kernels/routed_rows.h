// Work on the rows that `sort_into_groups` gave out, with its `places` and `sources`. Tensors are contiguous, and
// those that hold rows share a floating dtype. What a row with no source holds never reaches a result.
#pragma once

#include <quern/core/kernel.h>

namespace quern {

/// rows[places[t, j], :] = x[t, :].
QUERN_KERNEL(spread_rows, In x, In places, Out rows)
/// Zeroes the rows that have no source.
QUERN_KERNEL(clear_padding, In sources, Out rows)
/// x[t, :] = the f32 sum of rows[places[t, j], :] in order of j, plus the addend, which may be absent or x itself.
QUERN_KERNEL(collect_rows, In rows, In places, In addend, Out x)

}  // namespace quern
