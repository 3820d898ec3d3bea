// The ending of a Hopper product whose result goes to a sweep (see units.cuh). The multipliers leave their tile in
// shared memory as bf16 and go on to the next, while a warpgroup of its own takes it from there in patches.
#pragma once

#include <limits>

#include <quern/core/cuda/products/hopper.cuh>

namespace quern::cuda::hopper {

/// A tile on its way from the multipliers to the sweepers.
struct Handover {
  std::array<std::array<uint4, tile_columns / Patch::size>, tile_rows> tile;
  cutlass::arch::ClusterBarrier handed, taken;

  QUERN_DEVICE void init() const {
    handed.init(multipliers);
    taken.init(Patch::threads);
  }

  template <class Sums>
  QUERN_DEVICE void put(const Sums& sums, float scale, Cursor<1>& turn) {
    taken.wait(turn.phase ^ 1U);
#pragma unroll
    for (int first = 0; first < cute::size(sums); first += 8)
      store_sums(make_pack<BFloat16>([&](int i) { return sums(first + i) * scale; }), tile.data(), first / 8);
    handed.arrive();
    turn.advance();
  }

  /// Row `r` of this thread's patch in a strip.
  QUERN_DEVICE WholeRuns::Run run(int strip, int r) const {
    const uint4 bits = tile[Patch::row_in_strip() + r][strip * Patch::across + (threadIdx.x % Patch::across ^ r)];
    return {{bits.x, bits.y, bits.z, bits.w}};
  }
};

template <class Sweep>
struct Swept {
  using Shared = Handover;
  static constexpr int stages = 3;
  static constexpr int sweepers = Patch::threads;
  static constexpr int parts = Sweep::parts;
  static constexpr bool by_group = false;
  static constexpr int max_terms = std::numeric_limits<int>::max();
  Sweep sweep;

  QUERN_DEVICE void sweep_tiles(const Tiles<parts, by_group>& tiles, int rows, Handover& handover) const {
    constexpr int strips = tile_columns / parts / slab;
    const int step = static_cast<int>(gridDim.x / cluster_size);
    Cursor<1> turn;
    for (int index = blockIdx.x / cluster_size; index < tiles.count(); index += step) {
      const Tile own = tiles[index];
      if (own.row >= rows) continue;
      const auto prefetch_strip = [&](const Tile& tile, int strip) {
        const int row = tile.row + static_cast<int>(threadIdx.x % sweepers);
        if (row < rows && tile.column + strip * slab < sweep.width) sweep.prefetch_row(row, tile.column + strip * slab);
      };
      prefetch_strip(own, 0);
      handover.handed.wait(turn.phase);
#pragma unroll 1
      for (int strip = 0; strip < strips; ++strip) {
        if (strip + 1 < strips) prefetch_strip(own, strip + 1);
        const Patch patch(own.row, own.column + strip * slab, rows, sweep.width);
        sweep(patch, [&](int r, int part) { return handover.run(strip * parts + part, r); });
      }
      handover.taken.arrive();
      turn.advance();
    }
  }
};

}  // namespace quern::cuda::hopper
