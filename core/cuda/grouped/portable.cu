// A plain tiled product without tensor cores. The grid's y is the group, and its x shares out that group's tiles.
#include <algorithm>

#include <quern/core/cuda/grouped/problem.h>
#include <quern/core/cuda/pack.cuh>

namespace quern::cuda {
namespace {

constexpr int threads_across = 16;
constexpr int per_thread = 4;
constexpr int tile = threads_across * per_thread;
constexpr int depth = 16;
static_assert(threads_across * threads_across == block_size);

using Panel = float[depth][tile + 1];

/// Rows of a, or columns of b, from the tile's first on.
template <class T>
struct Lines {
  const T* data;
  int64_t count;
  int64_t stride;
  int64_t k_stride;

  QUERN_DEVICE void copy_to(Panel& panel, int64_t first, int64_t k) const {
    for (unsigned i = threadIdx.x; i < tile * depth; i += block_size) {
      const int64_t line = k_stride == 1 ? i / depth : i % tile;  // neighbouring threads read neighbouring elements
      const int64_t step = k_stride == 1 ? i % depth : i / tile;
      const bool inside = line < count && first + step < k;
      panel[step][line] = inside ? load_one(data + line * stride + (first + step) * k_stride) : 0;
    }
  }
};

template <class T, class Result>
QUERN_DEVICE void multiply_tile(const Lines<T>& rows, const Lines<T>& columns, int64_t k, bool accumulate, Result* y,
                                int64_t y_stride) {
  __shared__ Panel left;
  __shared__ Panel right;
  const auto row_of = [](int i) { return threadIdx.x / threads_across + i * threads_across; };
  const auto column_of = [](int j) { return threadIdx.x % threads_across + j * threads_across; };
  Floats<per_thread * per_thread> sums{};
  for (int64_t first = 0; first < k; first += depth) {
    __syncthreads();
    rows.copy_to(left, first, k);
    columns.copy_to(right, first, k);
    __syncthreads();
    for (int step = 0; step < depth; ++step) {
#pragma unroll
      for (int s = 0; s < per_thread * per_thread; ++s) {
        sums[s] += left[step][row_of(s / per_thread)] * right[step][column_of(s % per_thread)];
      }
    }
  }
#pragma unroll
  for (int s = 0; s < per_thread * per_thread; ++s) {
    const int64_t row = row_of(s / per_thread);
    const int64_t column = column_of(s % per_thread);
    if (row >= rows.count || column >= columns.count) continue;
    Result* to = y + row * y_stride + column;
    store_one(to, accumulate ? sums[s] + load_one(to) : sums[s]);
  }
}

template <class T, class Result>
__global__ void multiply_kernel(GroupedProblem p) {
  const auto [m, n, k] = p.size(blockIdx.y);
  const T* a = p.a.of_group<const T>(blockIdx.y, p.starts);
  const T* b = p.b.of_group<const T>(blockIdx.y, p.starts);
  auto* y = p.y.of_group<Result>(blockIdx.y, p.starts);
  const int64_t across = ceil_div(n, tile);
  for (int64_t index = blockIdx.x; index < ceil_div(m, tile) * across; index += gridDim.x) {
    const int64_t row = index / across * tile;
    const int64_t column = index % across * tile;
    multiply_tile<T>({a + row * p.a.row_stride, m - row, p.a.row_stride, p.a.column_stride},
                     {b + column * p.b.column_stride, n - column, p.b.column_stride, p.b.row_stride}, k, p.accumulate,
                     y + row * p.y.row_stride + column, p.y.row_stride);
  }
}

__global__ void clear_idle_kernel(GroupedProblem p) {
  if (p.size(blockIdx.y).m > 0) return;
  auto* y = p.y.of_group<float>(blockIdx.y, p.starts);
  for (int64_t i = thread_index(); i < p.largest.m * p.largest.n; i += int64_t{gridDim.x} * block_size) y[i] = 0;
}

dim3 grid_for(const GroupedProblem& problem, int64_t most_per_group) {
  const int64_t tiles = ceil_div(problem.largest.m, tile) * ceil_div(problem.largest.n, tile);
  return {static_cast<unsigned>(std::min(tiles, most_per_group)), static_cast<unsigned>(problem.groups)};
}

}  // namespace

void multiply_portably(const GroupedProblem& problem) {
  const dim3 grid = grid_for(problem, int64_t{2} * properties().multiProcessorCount);
  with_float_type(problem.a.dtype, [&]<class T>(T) {
    const auto kernel = problem.y.dtype == DType::f32 ? multiply_kernel<T, float> : multiply_kernel<T, T>;
    kernel<<<grid, block_size, 0, stream()>>>(problem);
  });
}

void clear_idle_groups(const GroupedProblem& problem) {
  constexpr int64_t enough_blocks = 32;
  clear_idle_kernel<<<grid_for(problem, enough_blocks), block_size, 0, stream()>>>(problem);
}

}  // namespace quern::cuda
