#pragma once

#include <cstdint>

namespace quern::trainers {

/// Where `index` goes under the random permutation of [0, size) that `key` chooses. It needs no table.
int64_t permute(int64_t index, int64_t size, uint64_t key);

}  // namespace quern::trainers
