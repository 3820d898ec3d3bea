// The work of attention's backward on Hopper, and how its blocks share that out.
#pragma once

#include <quern/core/cuda/attention/slabs.cuh>

namespace quern::cuda::hopper {

constexpr int tile_keys = 128;
/// As many as leave the same registers for either size of head.
template <int dim>
constexpr int tile_queries = 8192 / dim;

/// What a tile needs of each query besides its rows.
template <int dim>
struct QueryStats {
  float log_sums[tile_queries<dim>];    ///< to base 2, and infinite past the sequence's end
  float products[tile_queries<dim>];    ///< of y and its gradient
  float first_keys[tile_queries<dim>];  ///< where its document starts
};

/// 64 by 64 of the queries' gradient, as the warps and lanes hold it.
using QuerySums = std::array<std::array<std::array<float4, warp_size>, 8>, warpgroup / warp_size>;

/// [batch, seq, heads * dim].
struct Heads {
  BFloat16* data;
  int64_t sample_stride;
  int64_t token_stride;

  QUERN_DEVICE BFloat16* at(int sample, int token, int column) const {
    return data + sample * sample_stride + token * token_stride + column;
  }
};

template <int dim>
struct Backward {
  CUtensorMap q, k, v, dy;
  QueryStats<dim>* stats;  ///< [batch, heads, query tiles]
  QuerySums* sums;         ///< [batch, heads, query tiles, 2], whose halves are rows if dim is 64, and else columns
  const int32_t* starts;   ///< null without documents
  Heads dk, dv;
  int seq, key_heads, group, key_tiles, query_tiles;
  float scale;
};

/// A block's way through the tiles. It takes an early tile of keys and then as late a one, so all blocks work equally
/// long. It goes down the queries and then up, so those that start together meet the same ones in the cache.
template <int dim>
class Walk {
 public:
  QUERN_DEVICE explicit Walk(const Backward<dim>& problem)
      : problem_(problem), key_tile_(first_key_tile()), end_tile_(find_end()), query_tile_(end_tile_ - 1) {}

  QUERN_DEVICE bool done() const { return key_tile_ < 0; }
  QUERN_DEVICE int key() const { return key_tile_ * tile_keys; }
  QUERN_DEVICE int query() const { return query_tile_ * tile_queries<dim>; }
  QUERN_DEVICE int key_head() const { return static_cast<int>(blockIdx.y); }
  QUERN_DEVICE int head() const { return key_head() * problem_.group + member_; }
  QUERN_DEVICE int sample() const { return static_cast<int>(blockIdx.z); }
  QUERN_DEVICE int64_t tile() const {
    return (sample() * problem_.key_heads * problem_.group + head()) * int64_t{problem_.query_tiles} + query_tile_;
  }

  /// Returns whether the keys stay.
  QUERN_DEVICE bool advance() {
    if (++member_ < problem_.group) return true;
    member_ = 0;
    const bool early = key_tile_ == first_key_tile();
    query_tile_ += early ? -1 : 1;
    if (query() >= key() && query_tile_ < end_tile_) return true;
    const int late = problem_.key_tiles - 1 - key_tile_;
    key_tile_ = late > key_tile_ ? late : -1;
    query_tile_ = key() / tile_queries<dim>;
    if (!done()) end_tile_ = find_end();
    return false;
  }

 private:
  QUERN_DEVICE static int first_key_tile() { return static_cast<int>(blockIdx.x); }

  /// Of the tiles of queries that see any of these keys. The whole warp looks.
  QUERN_DEVICE int find_end() const {
    if (!problem_.starts) return problem_.query_tiles;
    const int32_t* starts = problem_.starts + int64_t{sample()} * problem_.seq;
    int end = 0;
#pragma unroll 1
    for (int tile = key() / tile_queries<dim> + threadIdx.x % warp_size; tile < problem_.query_tiles;
         tile += warp_size) {
      if (__ldg(starts + tile * tile_queries<dim>) < key() + tile_keys) end = tile + 1;
    }
    return __reduce_max_sync(whole_warp, end);
  }

  const Backward<dim>& problem_;
  int key_tile_;
  int end_tile_;
  int query_tile_;
  int member_ = 0;
};

}  // namespace quern::cuda::hopper
