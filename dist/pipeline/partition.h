#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace quern::dist {

/// Cuts a chain into `chunks` non-empty runs, and returns `chunks + 1` bounds: chunk c holds the links from
/// `bounds[c]` up to `bounds[c + 1]`. The costliest run is as cheap as can be, and then the runs are as even as can be.
/// A first link of no cost, such as an embedding, is alone only if every link is.
std::vector<int64_t> partition(std::span<const double> costs, int64_t chunks);

}  // namespace quern::dist
