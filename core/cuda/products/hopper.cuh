// A persistent matrix product from CUTLASS's building blocks, for the cases that libraries lack: groups whose sizes
// only the device knows, and an ending of our own. One warp loads, two warpgroups multiply 64 rows each, and an ending
// may have another to itself. Power limits the GPU, so the tile is as large as can be.
#pragma once

#include <quern/core/cuda/products/hopper_plan.h>
#include <quern/core/cuda/products/patch.cuh>
#include <quern/core/cuda/warpgroups.cuh>

namespace quern::cuda::hopper {

constexpr int multipliers = 2 * warpgroup;
constexpr int cluster_size = 2;  ///< whose blocks each load half of b for both

template <class Ending>
struct Shared {
  static constexpr int stages = Ending::stages;

  std::byte a[stages][tile_rows / slab][slab_bytes];
  std::byte b[stages][tile_columns / slab][slab_bytes];
  Ending::Shared ending;
  cutlass::arch::ClusterTransactionBarrier full[stages];
  cutlass::arch::ClusterBarrier empty[stages];
};

/// A factor's element type, and whether it is contiguous along k.
template <class T, DType type, bool k_major>
struct Factor {
  using Element = T;
  static constexpr DType dtype = type;
  static constexpr bool along_k = k_major;
  static constexpr int depth = depth_bytes / sizeof(T);
  static constexpr auto major = along_k ? cute::GMMA::Major::K : cute::GMMA::Major::MN;

  template <int lines, int stages>
  QUERN_DEVICE static auto stages_at(void* memory) {
    const cute::Shape<cute::Int<lines>, cute::Int<depth>, cute::Int<stages>> shape;
    const auto start = cute::make_smem_ptr(static_cast<T*>(memory));
    if constexpr (along_k) {
      return cute::make_tensor(start, cute::tile_to_shape(cute::GMMA::Layout_K_SW128_Atom<T>{}, shape));
    } else {
      return cute::make_tensor(start, cute::tile_to_shape(cute::GMMA::Layout_MN_SW128_Atom<T>{}, shape,
                                                          cute::Step<cute::_2, cute::_1, cute::_3>{}));
    }
  }

  QUERN_DEVICE static void load_slab(const CUtensorMap& map, void* barrier, std::byte* to, int line, int k, int group,
                                     bool for_both) {
    constexpr auto hint = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);
    auto* signal = static_cast<uint64_t*>(barrier);
    if (for_both) {
      cute::SM90_TMA_LOAD_MULTICAST_3D::copy(&map, signal, 0b11, hint, to, along_k ? k : line, along_k ? line : k,
                                             group);
    } else {
      cute::SM90_TMA_LOAD_3D::copy(&map, signal, hint, to, along_k ? k : line, along_k ? line : k, group);
    }
  }
};
using Bf16Rows = Factor<cute::bfloat16_t, DType::bf16, true>;
using Bf16Columns = Factor<cute::bfloat16_t, DType::bf16, false>;
using E4m3Rows = Factor<cute::float_e4m3_t, DType::e4m3, true>;
using E5m2Rows = Factor<cute::float_e5m2_t, DType::e5m2, true>;

/// A block's tile of the result. Its cluster's other block has the one above or below.
struct Tile {
  int row;
  int column;
  int group;  ///< where groups divide k
  int k_begin;
  int k_end;
};

/// Numbers the pairs of tiles in bands of rows, so that those in progress share their factors in the cache.
/// With two `parts`, a tile has slabs of each by turns.
template <int parts, bool by_group>
class Tiles {
 public:
  static constexpr int columns = tile_columns / parts;

  QUERN_PORTABLE Tiles(const Plan& plan, int rows)
      : plan_(plan),
        pairs_(static_cast<int>(ceil_div(rows, 2 * tile_rows))),
        across_(static_cast<int>(ceil_div(plan.n, columns))) {}

  QUERN_PORTABLE int count() const { return pairs_ * across_ * (by_group ? plan_.groups : 1); }

  QUERN_DEVICE Tile operator[](int index) const {
    constexpr int band = 8;
    const int group = by_group ? index / (pairs_ * across_) : 0;
    index -= group * pairs_ * across_;
    const int top = index / (band * across_) * band;
    const int height = min(band, pairs_ - top);
    index -= top * across_;
    const int row = (2 * (top + index % height) + static_cast<int>(blockIdx.x % cluster_size)) * tile_rows;
    return {row, index / height * columns, group, by_group ? __ldg(plan_.starts + group) : 0,
            by_group ? __ldg(plan_.starts + group + 1) : plan_.k};
  }

 private:
  const Plan& plan_;
  int pairs_;
  int across_;
};

/// The whole warp looks. Rows past the last group count as its.
QUERN_DEVICE int group_of(const Plan& plan, int row) {
  int earlier = 0;
  for (int group = 1 + static_cast<int>(threadIdx.x); group < plan.groups; group += warp_size)
    earlier += __ldg(plan.starts + group) <= row ? 1 : 0;
  return __reduce_add_sync(whole_warp, earlier);
}

template <class A, class B, class Ending, class AllTiles>
QUERN_DEVICE void load_tiles(const Plan& plan, const AllTiles& tiles, Shared<Ending>& shared) {
  Cursor<Ending::stages> at;
  for (int index = blockIdx.x / cluster_size; index < tiles.count(); index += gridDim.x / cluster_size) {
    const Tile own = tiles[index];
    const int group = Ending::by_group ? 0 : group_of(plan, own.row);
    const bool shares_b = Ending::by_group || group == group_of(plan, own.row ^ tile_rows);
    const auto load_steps = [&](int first_slab, auto for_both) {
#pragma unroll 1
      for (int k = own.k_begin; k < own.k_end; k += A::depth, at.advance()) {
        shared.empty[at.stage].wait(at.phase ^ 1U);
        if (cute::elect_one_sync()) {
          auto& full = shared.full[at.stage];
          full.arrive_and_expect_tx(sizeof shared.a[0] + sizeof shared.b[0]);
#pragma unroll
          for (int j = 0; j < tile_columns / slab; j += for_both ? cluster_size : 1) {
            const int i = first_slab + j;
            const int line = own.column + i / Ending::parts * slab + i % Ending::parts * plan.n;
            B::load_slab(plan.b, &full, shared.b[at.stage][i], line, k, group, for_both);
          }
#pragma unroll
          for (int i = 0; i < tile_rows / slab; ++i)
            A::load_slab(plan.a, &full, shared.a[at.stage][i], own.row + i * slab, k, 0, false);
        }
        __syncwarp();
      }
    };
    // Apart, since whatever is worked out between a stage's release and its loads delays them.
    shares_b ? load_steps(blockIdx.x % cluster_size, std::true_type{}) : load_steps(0, std::false_type{});
  }
}

template <class A, class B, class Ending, class AllTiles>
QUERN_DEVICE void multiply_tiles(const Plan& plan, const AllTiles& tiles, int rows, const Ending& ending,
                                 Shared<Ending>& shared) {
  using cute::_;
  using TileShape = cute::Shape<cute::Int<tile_rows>, cute::Int<tile_columns>, cute::Int<A::depth>>;
  // An instruction must fit the registers that a thread starts with, and with sweepers those are too few for the
  // widest.
  using Instruction =
      cute::Shape<cute::Int<tile_rows>, cute::Int<tile_columns / (Ending::sweepers > 0 ? 2 : 1)>, cute::Int<A::depth>>;
  const auto mma = cute::make_tiled_mma(
      cute::GMMA::ss_op_selector<typename A::Element, typename B::Element, float, Instruction, A::major, B::major>(),
      cute::Layout<cute::Shape<cute::_2, cute::_1, cute::_1>>{});
  const auto slice = mma.get_slice(__shfl_sync(whole_warp, (threadIdx.x / warpgroup - 1) * warpgroup, 0));
  const auto a = slice.make_fragment_A(slice.partition_A(A::template stages_at<tile_rows, Ending::stages>(shared.a)));
  const auto b =
      slice.make_fragment_B(slice.partition_B(B::template stages_at<tile_columns, Ending::stages>(shared.b)));
  const unsigned lane = threadIdx.x % warp_size;
  const float scale = plan.a_scale ? plan.a_scale->inverse * plan.b_scale->inverse : 1;

  Cursor<Ending::stages> at;
  Cursor<1> turn;
  for (int index = blockIdx.x / cluster_size; index < tiles.count(); index += gridDim.x / cluster_size) {
    const Tile own = tiles[index];
    int k = own.k_begin;
    do {
      const bool first = k == own.k_begin;
      const int end = k + min(own.k_end - k, Ending::max_terms);
      auto sums = cute::partition_fragment_C(mma, cute::take<0, 2>(TileShape{}));
      cute::clear(sums);
      cute::warpgroup_fence_operand(sums);
#pragma unroll 1
      for (; k < end; k += A::depth, at.advance()) {
        shared.full[at.stage].wait(at.phase);
        cute::warpgroup_arrive();
#pragma unroll
        for (int step = 0; step < cute::size<2>(a); ++step)
          cute::gemm(mma, a(_, _, step, at.stage), b(_, _, step, at.stage), sums);
        cute::warpgroup_commit_batch();
        // The other warpgroup fills the gap, and the stage is free a whole step sooner than if batches overlapped.
        cute::warpgroup_wait<0>();
        shared.empty[at.stage].arrive(lane, lane < cluster_size);
      }
      cute::warpgroup_fence_operand(sums);
      if (own.row >= rows) continue;
      if constexpr (Ending::sweepers > 0) {
        shared.ending.put(sums, scale, turn);
      } else {
        ending(sums, scale, own, rows, first);
      }
    } while (k < own.k_end);
  }
}

template <class Ending>
constexpr int threads_for = warpgroup + multipliers + Ending::sweepers;

template <class A, class B, class Ending>
__global__ void __cluster_dims__(cluster_size, 1, 1) __launch_bounds__(threads_for<Ending>, 1)
    product_kernel(const __grid_constant__ Plan plan, const __grid_constant__ Ending ending) {
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *reinterpret_cast<Shared<Ending>*>(memory);
  if (threadIdx.x == 0) {
    for (auto& barrier : shared.full) barrier.init(1);
    for (auto& barrier : shared.empty) barrier.init(cluster_size * multipliers / warp_size);
    if constexpr (Ending::sweepers > 0) shared.ending.init();
    cutlass::arch::fence_barrier_init();
  }
  const int rows = plan.starts && !Ending::by_group ? plan.starts[plan.groups] : plan.m;
  const Tiles<Ending::parts, Ending::by_group> tiles(plan, rows);
  cute::cluster_sync();
  if (threadIdx.x < warpgroup) {
    cutlass::arch::warpgroup_reg_dealloc<32>();
    if (threadIdx.x < warp_size) load_tiles<A, B>(plan, tiles, shared);
  } else if (threadIdx.x < warpgroup + multipliers) {
    cutlass::arch::warpgroup_reg_alloc<(Ending::sweepers > 0 ? 160 : 232)>();
    multiply_tiles<A, B>(plan, tiles, rows, ending, shared);
  } else if constexpr (Ending::sweepers > 0) {
    cutlass::arch::warpgroup_reg_alloc<160>();
    ending.sweep_tiles(tiles, rows, shared.ending);
  }
  cute::cluster_sync();  // the other block may still be signalling this one's barriers
}

/// Returns false if the factors are not of these kinds. `n` is the width of one part.
template <class A, class B, class Ending>
bool multiply(const Factors<In>& factors, int64_t m, int64_t n, const Ending& ending) {
  if (!suits(factors, A::dtype, B::dtype, A::along_k, B::along_k)) return false;
  const Plan plan = make_plan(factors, m, n);
  const double work = static_cast<double>(m * n * Ending::parts * plan.k) * sizeof(typename A::Element);
  const int clusters =
      std::min(Tiles<Ending::parts, Ending::by_group>(plan, plan.m).count(), multiprocessors_for(work) / cluster_size);
  const auto kernel = product_kernel<A, B, Ending>;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Shared<Ending>)));
  kernel<<<clusters * cluster_size, threads_for<Ending>, sizeof(Shared<Ending>), stream()>>>(plan, ending);
  return true;
}

}  // namespace quern::cuda::hopper
