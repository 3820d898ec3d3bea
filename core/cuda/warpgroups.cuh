// What Hopper's kernels share. In each, warpgroup 0 loads a ring of stages, and the others multiply 64 rows each.
#pragma once

#include <cute/tensor.hpp>
//
#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90.hpp>
#include <cutlass/arch/barrier.h>
#include <cutlass/arch/reg_reconfig.h>

#include <quern/core/cuda/pack.cuh>

namespace quern::cuda::hopper {

constexpr int warpgroup = 128;

/// A place in a ring of stages.
template <int stages>
struct Cursor {
  int stage = 0;
  uint32_t phase = 0;

  QUERN_DEVICE void advance() {
    if (++stage < stages) return;
    stage = 0;
    phase ^= 1U;
  }
};

/// A multiplier's sums come in pairs along a row. These are where pair `i / 2` lies in the tile.
QUERN_DEVICE int row_of_sum(int i) {
  return static_cast<int>((threadIdx.x - warpgroup) / warp_size * 16 + threadIdx.x % warp_size / 4) + i / 2 % 2 * 8;
}
QUERN_DEVICE int column_of_sum(int i) { return static_cast<int>(threadIdx.x % 4 * 2) + i / 4 * 8; }

/// Stores 16 columns of a multiplier's rows, the `step`th such, in a tile whose rows have their runs swizzled.
template <size_t runs>
QUERN_DEVICE void store_sums(const Pack<BFloat16>& sums, std::array<uint4, runs>* tile, int step) {
  const unsigned lane = threadIdx.x % warp_size;
  uint4& to = tile[(threadIdx.x - warpgroup) / warp_size * 16 + lane % 16][(2 * step + lane / 16) ^ lane % 8];
  const auto& words = sums.words;
  cute::SM90_U32x4_STSM_N::copy(words[0], words[1], words[2], words[3], reinterpret_cast<cute::uint128_t&>(to));
}

}  // namespace quern::cuda::hopper
