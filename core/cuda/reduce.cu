// Each input is read once, and no squares or widened copies are stored. A long sum is split among blocks, and a second
// launch adds their partial sums in a fixed order, where atomics would add them in any.
#include <limits>

#include <quern/core/cuda/reduce.cuh>
#include <quern/core/kernels/reduce.h>

namespace quern::cuda {
namespace {

// NOLINTBEGIN(bugprone-implicit-widening-of-multiplication-result): a thread's offset in its block fits 32 bits
constexpr int loads_in_flight = 4;

struct Totals {
  std::byte* bytes;
  DType dtype = DType::f32;
  bool accumulate = false;

  QUERN_DEVICE void write(int64_t index, float value) const {
    if (dtype == DType::bf16) return write(reinterpret_cast<BFloat16*>(bytes) + index, value);
    write(reinterpret_cast<float*>(bytes) + index, value);
  }
  template <class T>
  QUERN_DEVICE void write(T* to, float value) const {
    store_one(to, accumulate ? load_one(to) + value : value);
  }
};

/// Sums x[rows, width] into totals[rows, gridDim.y].
template <bool squares, class T>
__global__ void __launch_bounds__(block_size) sum_rows_kernel(const T* x, int64_t rows, int64_t width, Totals totals) {
  constexpr int n = pack_size<T>;
  const int64_t row = row_index();
  const int64_t end = row < rows ? width : 0;
  const int64_t tile = int64_t{blockDim.x} * n * loads_in_flight;
  x += row * width;

  float sum = 0;
  for (int64_t first = blockIdx.y * tile + threadIdx.x * n; first < end; first += gridDim.y * tile) {
    std::array<Pack<T>, loads_in_flight> packs;
#pragma unroll
    for (int u = 0; u < loads_in_flight; ++u) {
      const int64_t column = first + u * blockDim.x * n;
      packs[u] = load(x + column, end - column);
    }
    float part = 0;
    for (const auto& pack : packs) {
      for (int i = 0; i < n; ++i) part += squares ? pack[i] * pack[i] : pack[i];
    }
    sum += part;
  }
  sum = sum_row(sum);
  if (row < rows && threadIdx.x == 0) totals.write(row * gridDim.y + blockIdx.y, sum);
}

/// Sums x[outer, rows, width] into totals[outer, gridDim.y, width]. A block takes one of `strips` strips of columns.
template <class T>
__global__ void __launch_bounds__(block_size)
    sum_columns_kernel(const T* x, int64_t rows, int64_t width, unsigned strips, Totals totals) {
  constexpr int n = pack_size<T>;
  const int64_t outer = blockIdx.x / strips;
  const int64_t column = (int64_t{blockIdx.x % strips} * blockDim.x + threadIdx.x) * n;
  const int64_t tile = int64_t{blockDim.y} * loads_in_flight;
  x += outer * rows * width + column;

  Floats<n> sums{};
  for (int64_t first = blockIdx.y * tile + threadIdx.y; first < rows; first += gridDim.y * tile) {
    std::array<Pack<T>, loads_in_flight> packs;
#pragma unroll
    for (int u = 0; u < loads_in_flight; ++u) {
      const int64_t row = first + u * blockDim.y;
      packs[u] = load(x + row * width, row < rows ? width - column : 0);
    }
    for (const auto& pack : packs) {
      for (int i = 0; i < n; ++i) sums[i] += pack[i];
    }
  }
  sums = sum_column(sums);
  if (threadIdx.y != 0) return;
#pragma unroll
  for (int i = 0; i < n; ++i) {
    if (column + i < width) totals.write((outer * gridDim.y + blockIdx.y) * width + column + i, sums[i]);
  }
}

struct Candidate {
  float value;
  int32_t index;

  QUERN_DEVICE bool beats(const Candidate& other) const {
    if (isnan(value) != isnan(other.value)) return isnan(value);
    return isnan(value) || value == other.value ? index < other.index : value > other.value;
  }
};

template <class T>
__global__ void __launch_bounds__(max_block_size)
    argmax_kernel(const T* x, int32_t* index, int64_t rows, int64_t width) {
  constexpr int n = pack_size<T>;
  const Candidate none{-std::numeric_limits<float>::infinity(), std::numeric_limits<int32_t>::max()};
  const auto better = [](Candidate a, Candidate b) { return a.beats(b) ? a : b; };
  const int64_t row = row_index();

  Candidate best = none;
  for (int64_t column = threadIdx.x * n; row < rows && column < width; column += blockDim.x * n) {
    const auto pack = load(x + row * width + column, width - column, none.value);  // padding loses every tie
#pragma unroll
    for (int i = 0; i < n; ++i) best = better(best, {pack[i], static_cast<int32_t>(column + i)});
  }
  best = reduce_row(best, none, better);
  if (row < rows && threadIdx.x == 0) index[row] = best.index;
}

/// How many blocks share a sum that would take each thread `loads` loads: enough to fill the GPU, if it is that long.
unsigned count_splits(unsigned blocks, int64_t loads) {
  constexpr int64_t enough_blocks = 4096;
  constexpr int64_t least_loads = 16;
  return std::max<int64_t>(1, std::min(loads / least_loads, enough_blocks / blocks));
}

template <bool squares, class T>
void sum_rows(const T* x, int64_t rows, int64_t width, Totals totals) {
  const int64_t packs = ceil_div(width, pack_size<T>);
  const dim3 block = row_block(std::min<int64_t>(ceil_div(packs, loads_in_flight), block_size));
  dim3 grid(blocks_for(rows, block.y));
  grid.y = count_splits(grid.x, packs / block.x);
  if (grid.y == 1) return sum_rows_kernel<squares><<<grid, block, 0, stream()>>>(x, rows, width, totals);

  auto* partials = scratch<float>(rows * grid.y);
  sum_rows_kernel<squares><<<grid, block, 0, stream()>>>(x, rows, width, {reinterpret_cast<std::byte*>(partials)});
  sum_rows<false>(partials, rows, grid.y, totals);
}

template <class T>
void sum_columns(const T* x, int64_t outer, int64_t rows, int64_t width, Totals totals) {
  // A strip is one cache line wide, unless there are too few rows to keep a block of that shape busy.
  const int64_t packs = ceil_div(width, pack_size<T>);
  const int64_t strip = std::max<int64_t>(8, block_size / std::bit_ceil<uint64_t>(ceil_div(rows, loads_in_flight)));
  const dim3 block = row_block(std::min(packs, strip));
  const unsigned strips = blocks_for(packs, block.x);
  dim3 grid(outer * strips);
  grid.y = count_splits(grid.x, rows / block.y);
  if (grid.y == 1) return sum_columns_kernel<<<grid, block, 0, stream()>>>(x, rows, width, strips, totals);

  auto* partials = scratch<float>(outer * grid.y * width);
  sum_columns_kernel<<<grid, block, 0, stream()>>>(x, rows, width, strips, {reinterpret_cast<std::byte*>(partials)});
  sum_columns(partials, outer, grid.y, width, totals);
}

// NOLINTEND(bugprone-implicit-widening-of-multiplication-result)

}  // namespace

void sum(In x, Out y, bool accumulate) {
  const Totals totals{y.bytes, y.dtype, accumulate};
  with_float_type(x.dtype, [&]<class T>(T) {
    if (x.shape[2] == 1) return sum_rows<false>(x.data<T>(), x.shape[0], x.shape[1], totals);
    sum_columns(x.data<T>(), x.shape[0], x.shape[1], x.shape[2], totals);
  });
}

void sum_partials(const float* partials, int64_t count, const Out& total) {
  sum_columns(partials, 1, count, total.numel(), {total.bytes});
}

void sum_squares(In x, Out total, bool accumulate) {
  sum_rows<true>(x.data<float>(), 1, x.numel(), {total.bytes, DType::f32, accumulate});
}

void argmax(In x, Out index) {
  const int64_t rows = index.numel();
  const int64_t width = x.shape[-1];
  with_float_type(x.dtype, [&]<class T>(T) {
    const dim3 block = row_block(ceil_div(width, pack_size<T>));
    argmax_kernel<<<blocks_for(rows, block.y), block, 0, stream()>>>(x.data<T>(), index.data<int32_t>(), rows, width);
  });
}

}  // namespace quern::cuda
