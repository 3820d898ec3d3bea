#include <bit>
#include <utility>

#include <quern/core/kernels/philox.h>
#include <quern/trainers/data/permutation.h>

namespace quern::trainers {

// A Feistel network permutes the next power of four. Applying it again until the result is below `size` permutes
// [0, size), and takes at most four passes on average.
int64_t permute(int64_t index, int64_t size, uint64_t key) {
  constexpr uint32_t rounds = 8;
  const auto limit = static_cast<uint64_t>(size);
  const auto half_bits = static_cast<unsigned>(std::bit_width(limit) + 1) / 2;
  const uint64_t mask = (uint64_t{1} << half_bits) - 1;
  auto position = static_cast<uint64_t>(index);
  do {
    uint64_t left = position >> half_bits;
    uint64_t right = position & mask;
    for (uint32_t round = 0; round < rounds; ++round) {
      left = std::exchange(right, (left + philox(key, right, round)[0]) & mask);
    }
    position = left << half_bits | right;
  } while (position >= limit);
  return static_cast<int64_t>(position);
}

}  // namespace quern::trainers
