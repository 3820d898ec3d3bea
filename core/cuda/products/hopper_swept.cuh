// The ending of a Hopper product whose result goes to a sweep (see units.cuh). The tile is rounded to bf16, and passes
// through shared memory one half at a time, to change from the tensor cores' layout to patches.
#pragma once

#include <limits>

#include <quern/core/cuda/products/hopper.cuh>

namespace quern::cuda::hopper {

template <class Sweep>
struct Swept {
  static constexpr int parts = Sweep::parts;
  static constexpr bool by_group = false;
  static constexpr int max_terms = std::numeric_limits<int>::max();
  Sweep sweep;

  /// During the product's last steps, so that memory is busy while the tensor cores are.
  QUERN_DEVICE void prefetch_for(const Tile& own, int rows, int steps_left) const {
    constexpr int steps = 8;
    if (steps_left >= steps || steps_left % (steps / 2) != 1) return;
    const int row = own.row + static_cast<int>(threadIdx.x % warpgroup);
    const int column = own.column + ((steps_left < steps / 2 ? 2 : 0) + side()) * slab;
    if (row < rows && column < sweep.width) sweep.prefetch_row(row, column);
  }

  template <class Sums>
  QUERN_DEVICE void operator()(const Sums& sums, float scale, const Tile& own, int rows, bool /*first*/,
                               Staging& staging) const {
    // With one part, each warpgroup takes a strip of either half. With two, it takes the whole of one half.
    Runs runs;
    put_half<0>(sums, scale, staging);
    take(staging, runs);
    put_half<1>(sums, scale, staging);
    if (parts == 2 && side() == 1) take(staging, runs);
#pragma unroll 1
    for (int half = 0; half < 2 / parts; ++half) {
      if (half == 1) take(staging, runs);
      const Patch patch(own.row, own.column + (2 * half + side()) * slab, rows, sweep.width);
      sweep(patch, [&](int r, int part) { return runs[r][part]; });
    }
  }

 private:
  using Runs = std::array<std::array<WholeRuns::Run, parts>, Patch::size>;

  QUERN_DEVICE static int side() { return static_cast<int>(threadIdx.x / warpgroup) - 1; }

  template <int half, class Sums>
  QUERN_DEVICE static void put_half(const Sums& sums, float scale, Staging& staging) {
    constexpr int count = tile_rows * tile_columns / multipliers / 2;
    const unsigned lane = threadIdx.x % warp_size;
    auto& row = staging[(threadIdx.x - warpgroup) / warp_size * 16 + lane % 16];
    cutlass::arch::NamedBarrier::sync(multipliers, 0);
#pragma unroll
    for (int first = 0; first < count; first += 8) {
      const auto words = make_pack<BFloat16>([&](int i) { return sums(half * count + first + i) * scale; }).words;
      auto& to = reinterpret_cast<cute::uint128_t&>(row[(first / 4 + lane / 16) ^ lane % 8]);
      cute::SM90_U32x4_STSM_N::copy(words[0], words[1], words[2], words[3], to);
    }
    cutlass::arch::NamedBarrier::sync(multipliers, 0);
  }

  QUERN_DEVICE static void take(const Staging& staging, Runs& runs) {
#pragma unroll
    for (int i = 0; i < Patch::size * parts; ++i) {
      const int r = i / parts;
      const int strip = parts == 2 ? i % parts : side();
      const uint4 bits = staging[Patch::row_in_strip() + r][strip * Patch::across + (threadIdx.x % Patch::across ^ r)];
      runs[r][i % parts] = {{bits.x, bits.y, bits.z, bits.w}};
    }
  }
};

}  // namespace quern::cuda::hopper
