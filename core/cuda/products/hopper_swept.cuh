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

  // `steps` are those of a tile's product.

  QUERN_DEVICE static void prepare(int steps, Handover& handover) {
    handover.handed.init(multipliers);
    handover.taken.init(sweepers + (is_helped(steps) ? multipliers : 0));
  }

  template <class Sums>
  QUERN_DEVICE void hand_over(const Sums& sums, float scale, const Tile& own, int rows, int steps, Handover& handover,
                              Cursor<1>& turn) const {
    handover.taken.wait(turn.phase ^ 1U);
#pragma unroll
    for (int first = 0; first < cute::size(sums); first += 8)
      store_sums(make_pack<BFloat16>([&](int i) { return sums(first + i) * scale; }), handover.tile.data(), first / 8);
    handover.handed.arrive();
    if (is_helped(steps)) {
      handover.handed.wait(turn.phase);
      sweep_strip(own, rows, strips - static_cast<int>(threadIdx.x / warpgroup), handover);
      handover.taken.arrive();
    }
    turn.advance();
  }

  QUERN_DEVICE void sweep_tiles(const Tiles<parts, by_group>& tiles, int rows, int steps, Handover& handover) const {
    const int count = strips - (is_helped(steps) ? multipliers / warpgroup : 0);
    Cursor<1> turn;
    for (int index = blockIdx.x / cluster_size; index < tiles.count(); index += gridDim.x / cluster_size) {
      const Tile own = tiles[index];
      if (own.row >= rows) continue;
      prefetch_strip(own, rows, 0);
      for (int strip = count; strip < strips; ++strip) prefetch_strip(own, rows, strip);
      handover.handed.wait(turn.phase);
#pragma unroll 1
      for (int strip = 0; strip < count; ++strip) {
        if (strip + 1 < count) prefetch_strip(own, rows, strip + 1);
        sweep_strip(own, rows, strip, handover);
      }
      handover.taken.arrive();
      turn.advance();
    }
  }

 private:
  static constexpr int strips = tile_columns / parts / slab;

  /// Where the product is short beside the sweep, each warpgroup of multipliers takes a strip before it goes on.
  QUERN_DEVICE static bool is_helped(int steps) { return Sweep::steps_per_strip > 0 && steps < (strips - 1) * Sweep::steps_per_strip; }

  QUERN_DEVICE void prefetch_strip(const Tile& own, int rows, int strip) const {
    const int row = own.row + static_cast<int>(threadIdx.x % sweepers);
    if (row < rows && own.column + strip * slab < sweep.width) sweep.prefetch_row(row, own.column + strip * slab);
  }

  QUERN_DEVICE void sweep_strip(const Tile& own, int rows, int strip, const Handover& handover) const {
    const Patch patch(own.row, own.column + strip * slab, rows, sweep.width);
    sweep(patch, [&](int r, int part) { return handover.run(strip * parts + part, r); });
  }
};

}  // namespace quern::cuda::hopper
