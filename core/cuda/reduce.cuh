// Reductions within a block whose x runs along a row and whose y runs over rows. Their order is fixed.
// Every thread of the block must call them, even one whose row is past the end.
#pragma once

#include <algorithm>
#include <bit>

#include <quern/core/cuda/pack.cuh>

namespace quern::cuda {

/// A block with at least `threads` to a row: an even share of a warp, or whole warps. Its y is a power of two.
inline dim3 row_block(int64_t threads) {
  const auto wanted = static_cast<unsigned>(std::clamp<int64_t>(threads, 1, max_block_size));
  const unsigned x = wanted <= warp_size ? std::bit_ceil(wanted) : static_cast<unsigned>(round_up(wanted, warp_size));
  return {x, std::bit_floor(std::max(1U, block_size / x))};
}

QUERN_DEVICE int64_t row_index() { return int64_t{blockIdx.x} * blockDim.y + threadIdx.y; }

/// For a persistent kernel: as many blocks as the GPU holds at once, unless the rows need fewer.
template <class Function>
unsigned resident_blocks(Function kernel, dim3 block, int64_t rows) {
  int per_multiprocessor = 0;
  check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&per_multiprocessor, kernel, block.x * block.y, 0));
  return std::min<unsigned>(blocks_for(rows, block.y), per_multiprocessor * properties().multiProcessorCount);
}

template <class T, class Combine>
QUERN_DEVICE T reduce_lanes(T value, unsigned lanes, Combine combine) {
#pragma unroll
  for (unsigned distance = warp_size / 2; distance > 0; distance /= 2) {
    if (distance >= lanes) continue;
    std::array<uint32_t, sizeof(T) / 4> words;
    memcpy(&words, &value, sizeof(T));
    for (uint32_t& word : words) word = __shfl_xor_sync(whole_warp, word, distance);
    T other;
    memcpy(&other, &words, sizeof(T));
    value = combine(value, other);
  }
  return value;
}

/// Gives every thread of a row the result. `combine` must commute.
template <class T, class Combine>
QUERN_DEVICE T reduce_row(T value, T identity, Combine combine) {
  value = reduce_lanes(value, blockDim.x, combine);
  if (blockDim.x <= warp_size) return value;

  __shared__ T of_warp[max_block_size / warp_size];
  const unsigned warps = blockDim.x / warp_size;
  const unsigned lane = threadIdx.x % warp_size;
  T* of_row = of_warp + threadIdx.y * warps;
  __syncthreads();  // the previous call may still be reading
  if (lane == 0) of_row[threadIdx.x / warp_size] = value;
  __syncthreads();
  if (lane < warps) identity = of_row[lane];
  return reduce_lanes(identity, warp_size, combine);
}

template <size_t n>
QUERN_DEVICE std::array<float, n> sum_row(std::array<float, n> values) {
  return reduce_row(values, {}, [](auto a, const auto& b) {
    for (size_t i = 0; i < n; ++i) a[i] += b[i];
    return a;
  });
}

QUERN_DEVICE float sum_row(float value) { return sum_row(Floats<1>{value})[0]; }

/// Sums over the rows of a `row_block`. Only its first row gets the result.
template <size_t n>
QUERN_DEVICE std::array<float, n> sum_column(std::array<float, n> values) {
  __shared__ float handed[n][block_size / 2];
  for (unsigned half = blockDim.y / 2; half > 0; half /= 2) {
    const unsigned slot = (threadIdx.y & (half - 1)) * blockDim.x + threadIdx.x;
    __syncthreads();
    if (threadIdx.y >= half && threadIdx.y < 2 * half) {
      for (size_t i = 0; i < n; ++i) handed[i][slot] = values[i];
    }
    __syncthreads();
    if (threadIdx.y < half) {
      for (size_t i = 0; i < n; ++i) values[i] += handed[i][slot];
    }
  }
  return values;
}

/// Writes up to `count` of the block's column sums.
template <size_t n>
QUERN_DEVICE void store_column_sums(float* to, int64_t count, const std::array<float, n>& values) {
  const auto sums = sum_column(values);
  if (threadIdx.y == 0) store(to, count, make_pack<float, n>([&](int i) { return sums[i]; }));
}

/// Sets `total` to the sum of `count` arrays of its size, which follow each other in `partials`.
void sum_partials(const float* partials, int64_t count, const Out& total);

}  // namespace quern::cuda
