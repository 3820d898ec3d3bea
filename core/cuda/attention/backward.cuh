// The backward of causal attention. A block keeps 128 keys, and meets every later tile of queries of every head that
// shares them, so their gradients stay in registers. Two warpgroups each do that for 64 keys. They hand the scores'
// gradient to a third, which adds the queries' gradient to f32 sums. No warpgroup waits for another in step, so the
// tensor cores have work while one takes its exponentials.
#pragma once

#include <limits>
#include <numbers>

#include <quern/core/cuda/attention/walk.cuh>
#include <quern/core/kernels/math.h>

namespace quern::cuda::hopper {

template <int dim>
struct BackwardShared {
  static constexpr int stages = 3;
  static constexpr int handovers = 2;

  Slabs<tile_keys, dim> k, v;
  Slabs<tile_queries<dim>, dim> q[stages], dy[stages];
  Slabs<tile_keys, tile_queries<dim>> dscores[handovers];
  QuerySums staging[dim / slab];
  QueryStats<dim> stats[stages];
  cutlass::arch::ClusterTransactionBarrier keys_loaded, queries_loaded[stages];
  cutlass::arch::ClusterBarrier handed[handovers], taken[handovers];
};

/// Lanes swap pairs, so that each store fills whole sectors.
template <int dim>
QUERN_DEVICE void store_key_gradient(const Sums<dim>& sums, float scale, BFloat16* row, int64_t stride, int rows) {
  const bool odd = threadIdx.x % 2 == 1;
  row += (odd ? 8 : 0) + threadIdx.x % 4 / 2 * 4;
#pragma unroll
  for (int first = 0; first < dim / 2; first += 8) {
    const auto words = make_pack<BFloat16>([&](int i) { return sums[first + i] * scale; }).words;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t other = __shfl_xor_sync(whole_warp, odd ? words[half] : words[half + 2], 1);
      const uint2 run = odd ? uint2{other, words[half + 2]} : uint2{words[half], other};
      if (8 * half < rows) *reinterpret_cast<uint2*>(row + stride * 8 * half + int64_t{2} * first) = run;
    }
  }
}

/// Of the query that sum `i` belongs to.
QUERN_DEVICE float of_query(const float* values, int i) {
  const float2 pair = reinterpret_cast<const float2*>(values)[threadIdx.x % 4 + i / 4 * 4];
  return i % 2 == 0 ? pair.x : pair.y;
}

/// Those after their query, or before its document. `key` and `query` are the tile's first.
template <int dim>
QUERN_DEVICE void hide_keys(Sums<tile_queries<dim>>& scores, int key, int query, const float* first_keys) {
  constexpr int queries = tile_queries<dim>;
  constexpr float hidden = -std::numeric_limits<float>::infinity();
  if (query < key + tile_keys) {
    const int lead = key + row_of_sum(0) - query - column_of_sum(0);
#pragma unroll
    for (int i = 0; i < queries / 2; ++i) {
      if (lead > i / 4 * 8 + i % 2 - i / 2 % 2 * 8) scores[i] = hidden;
    }
  }
  if (first_keys && first_keys[queries - 1] > static_cast<float>(key)) {
    const auto row = static_cast<float>(key + row_of_sum(0));
#pragma unroll
    for (int i = 0; i < queries / 2; ++i) {
      if ((i / 2 % 2 == 0 ? row : row + 8) < of_query(first_keys, i)) scores[i] = hidden;
    }
  }
}

/// All of it is transposed, with keys for rows, so that the probabilities are a left factor where they lie.
template <int dim>
QUERN_DEVICE void differentiate_keys(const Backward<dim>& problem, BackwardShared<dim>& shared) {
  using Shared = BackwardShared<dim>;
  constexpr int queries = tile_queries<dim>;
  using Keys = SharedFactor<Major::K, tile_keys>;
  const int top = __shfl_sync(whole_warp, (threadIdx.x / warpgroup - 1) * slab, 0);
  const float scale = problem.scale * std::numbers::log2e_v<float>;
  Cursor<Shared::stages> at;
  Cursor<Shared::handovers> to;
  uint32_t keys_phase = 0;
  for (Walk walk(problem); !walk.done(); keys_phase ^= 1U) {
    const int key = walk.key();
    Sums<dim> dk{};
    Sums<dim> dv{};
    shared.keys_loaded.wait(keys_phase);
#pragma unroll 1
    do {
      Sums<queries> p;
      shared.queries_loaded[at.stage].wait(at.phase);
      start_product<dim>(p, Keys(&shared.k[0][top]), SharedFactor<Major::K, queries>(&shared.q[at.stage]));
      const QueryStats<dim>& stats = shared.stats[at.stage];
      cute::warpgroup_wait<0>();
      fence(p);
      hide_keys<dim>(p, key, walk.query(), problem.starts ? stats.first_keys : nullptr);
      RegisterFactor<queries> probabilities;
#pragma unroll
      for (int first = 0; first < queries / 2; first += 8) {
        probabilities[first / 8] = make_pack<BFloat16>(
            [&](int i) { return math::exp2(p[first + i] * scale - of_query(stats.log_sums, first + i)); });
      }
      fence(probabilities);
      // Again, only to keep the assembler from starting the next product while there are no registers for it.
      shared.queries_loaded[at.stage].wait(at.phase);

      Sums<queries> dp;
      start_product<dim>(dp, Keys(&shared.v[0][top]), SharedFactor<Major::K, queries>(&shared.dy[at.stage]));
      start_adding(dv, probabilities, SharedFactor<Major::MN, queries>(&shared.dy[at.stage]));
      cute::warpgroup_wait<1>();
      fence(dp);
      RegisterFactor<queries> dscores;
#pragma unroll
      for (int first = 0; first < queries / 2; first += 8) {
        dscores[first / 8] = make_pack<BFloat16>(
            [&](int i) { return probabilities[first / 8][i] * (dp[first + i] - of_query(stats.products, first + i)); });
      }
      fence(dscores);
      start_adding(dk, dscores, SharedFactor<Major::MN, queries>(&shared.q[at.stage]));

      shared.taken[to.stage].wait(to.phase ^ 1U);
#pragma unroll
      for (int step = 0; step < queries / terms_per_step; ++step)
        store_sums(dscores[step], shared.dscores[to.stage][step / 4].data(), step % 4);
      cutlass::arch::fence_view_async_shared();
      shared.handed[to.stage].arrive();
      cute::warpgroup_wait<1>();
      at.advance();
      to.advance();
    } while (walk.advance());
    cute::warpgroup_wait<0>();
    fence(dk);
    fence(dv);

    const int row = key + row_of_sum(0);
    const auto store = [&](const Sums<dim>& sums, float factor, const Heads& heads) {
      store_key_gradient<dim>(sums, factor, heads.at(walk.sample(), row, walk.key_head() * dim), heads.token_stride,
                              problem.seq - row);
    };
    store(dk, problem.scale, problem.dk);
    store(dv, 1, problem.dv);
  }
}

/// One warp's part, through the copy engine. The warp takes turns with `rooms` such as `staging`.
template <int rooms>
QUERN_DEVICE void add_to(QuerySums::value_type& sums, const Sums<slab>& dq, QuerySums::value_type& staging) {
  const unsigned lane = threadIdx.x % warp_size;
  cute::tma_store_wait<rooms - 1>();
  __syncwarp();
#pragma unroll
  for (size_t i = 0; i < 8; ++i) staging[i][lane] = {dq[4 * i], dq[4 * i + 1], dq[4 * i + 2], dq[4 * i + 3]};
  cutlass::arch::fence_view_async_shared();
  __syncwarp();
  if (lane == 0) {
    asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;"
                 :
                 : "l"(__cvta_generic_to_global(&sums)), "r"(cute::cast_smem_ptr_to_uint(&staging)), "n"(sizeof staging)
                 : "memory");
    cute::tma_store_arrive();
  }
  __syncwarp();
}

/// This warpgroup also loads: once a step's scores are handed over, no one reads the stage of the step before.
template <int dim>
QUERN_DEVICE void differentiate_queries(const Backward<dim>& problem, BackwardShared<dim>& shared) {
  using Shared = BackwardShared<dim>;
  const int warp = __shfl_sync(whole_warp, threadIdx.x / warp_size, 0);
  Walk ahead(problem);
  Cursor<Shared::stages> at;
  const auto load_queries = [&] {
    if (ahead.done()) return;
    if (warp == 0 && cute::elect_one_sync()) {
      auto& loaded = shared.queries_loaded[at.stage];
      loaded.arrive_and_expect_tx(2 * sizeof shared.q[0] + sizeof shared.stats[0]);
      const auto load = [&](const CUtensorMap& map, auto& tile) {
        load_slabs<tile_queries<dim>, dim>(map, &loaded, tile, ahead.sample(), ahead.query(), ahead.head() * dim);
      };
      load(problem.q, shared.q[at.stage]);
      load(problem.dy, shared.dy[at.stage]);
      cute::SM90_BULK_COPY_G2S::copy(problem.stats + ahead.tile(), reinterpret_cast<uint64_t*>(&loaded),
                                     &shared.stats[at.stage], sizeof shared.stats[0]);
    }
    __syncwarp();
    ahead.advance();
    at.advance();
  };

  Cursor<Shared::handovers> from;
  for (Walk walk(problem); !walk.done();) {
    if (warp == 0 && cute::elect_one_sync()) {
      shared.keys_loaded.arrive_and_expect_tx(2 * sizeof shared.k);
      const auto load = [&](const CUtensorMap& map, auto& tile) {
        load_slabs<tile_keys, dim>(map, &shared.keys_loaded, tile, walk.sample(), walk.key(), walk.key_head() * dim);
      };
      load(problem.k, shared.k);
      load(problem.v, shared.v);
    }
    __syncwarp();
#pragma unroll 1
    for (int i = 1; i < Shared::stages && walk.key() == blockIdx.x * tile_keys; ++i) load_queries();
#pragma unroll 1
    do {
      shared.handed[from.stage].wait(from.phase);
      load_queries();
#pragma unroll 1
      for (int half = 0; half < 2; ++half) {
        using Factor = SharedFactor<Major::MN, tile_keys>;
        Sums<slab> dq;
        start_product<tile_keys>(dq, Factor(&shared.dscores[from.stage][dim == slab ? half : 0]),
                                 Factor(&shared.k[dim == slab ? 0 : half]));
        cute::warpgroup_wait<0>();
        fence(dq);
        if (half == 1) shared.taken[from.stage].arrive();
        add_to<dim / slab>(problem.sums[2 * walk.tile() + half][warp], dq, shared.staging[half % (dim / slab)][warp]);
      }
      from.advance();
    } while (walk.advance());
    cutlass::arch::NamedBarrier::sync(warpgroup, 0);  // before the keys are replaced
  }
  cute::tma_store_wait<0>();
}

template <int dim>
__global__ void __launch_bounds__(3 * warpgroup, 1) backward_kernel(const __grid_constant__ Backward<dim> problem) {
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *reinterpret_cast<BackwardShared<dim>*>(memory);
  if (threadIdx.x == 0) {
    shared.keys_loaded.init(1);
    for (auto& barrier : shared.queries_loaded) barrier.init(1);
    for (auto& barrier : shared.handed) barrier.init(2 * warpgroup);
    for (auto& barrier : shared.taken) barrier.init(warpgroup);
    cutlass::arch::fence_barrier_init();
  }
  __syncthreads();
  if (threadIdx.x < warpgroup) {
    cutlass::arch::warpgroup_reg_dealloc<72>();
    differentiate_queries(problem, shared);
  } else {
    cutlass::arch::warpgroup_reg_alloc<216>();
    differentiate_keys(problem, shared);
  }
}

}  // namespace quern::cuda::hopper
