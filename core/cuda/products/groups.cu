// A plain tiled product for every dtype, size and GPU. The grid's y is the group, and its x shares out its tiles.
#include <algorithm>

#include <quern/core/cuda/products/groups.h>
#include <quern/core/cuda/products/patch.cuh>

namespace quern::cuda {
namespace {

constexpr int threads_across = 16;
constexpr int per_thread = 4;
constexpr int tile = threads_across * per_thread;
constexpr int depth = 16;
static_assert(threads_across * threads_across == block_size);

using Panel = float[depth][tile + 1];

/// The lines of a factor, each of which runs along k.
struct Lines {
  In x;
  int64_t offset;
  int64_t count;

  QUERN_DEVICE float at(int64_t line, int64_t k) const {
    const int64_t i = offset + line * x.strides[-2] + k * x.strides[-1];
    if (x.dtype == DType::f32) return x.data<float>()[i];
    if (x.dtype == DType::bf16) return load_one(x.data<BFloat16>() + i);
    return x.dtype == DType::e4m3 ? static_cast<float>(x.data<E4m3>()[i]) : static_cast<float>(x.data<E5m2>()[i]);
  }

  QUERN_DEVICE void copy_to(Panel& panel, int64_t first_line, int64_t first_k, int64_t terms) const {
    for (unsigned i = threadIdx.x; i < tile * depth; i += block_size) {
      const int64_t line =
          x.strides[-1] == 1 ? i / depth : i % tile;  // neighbouring threads read neighbouring elements
      const int64_t step = x.strides[-1] == 1 ? i % depth : i / tile;
      panel[step][line] =
          first_line + line < count && first_k + step < terms ? at(first_line + line, first_k + step) : 0;
    }
  }
};

QUERN_DEVICE unsigned row_of(int sum) { return threadIdx.x / threads_across + sum / per_thread * threads_across; }
QUERN_DEVICE unsigned column_of(int sum) { return threadIdx.x % threads_across + sum % per_thread * threads_across; }

QUERN_DEVICE Floats<per_thread * per_thread> multiply_tile(const Lines& a, const Lines& b, int64_t top, int64_t left,
                                                           int64_t terms) {
  __shared__ Panel rows;
  __shared__ Panel columns;
  Floats<per_thread * per_thread> sums{};
  for (int64_t first = 0; first < terms; first += depth) {
    __syncthreads();
    a.copy_to(rows, top, first, terms);
    b.copy_to(columns, left, first, terms);
    __syncthreads();
    for (int step = 0; step < depth; ++step) {
#pragma unroll
      for (int s = 0; s < per_thread * per_thread; ++s) sums[s] += rows[step][row_of(s)] * columns[step][column_of(s)];
    }
  }
  return sums;
}

template <class Result>
__global__ void multiply_kernel(Factors<In> factors, bool accumulate, Out y) {
  const auto& [left, right, a_scale, b_scale, starts] = factors;
  const int64_t group = blockIdx.y;
  const int64_t start = starts.data<int32_t>()[group];
  const int64_t size = starts.data<int32_t>()[group + 1] - start;
  const bool by_group = y.shape.rank() == 3;
  const Lines a{left, start * left.strides[by_group ? 1 : 0], by_group ? y.shape[1] : size};
  const Lines b{right, by_group ? start * right.strides[1] : group * right.strides[0], y.shape[-1]};
  Result* result = y.data<Result>() + (by_group ? group : start) * y.strides[0];
  const float scale = is_fp8(left.dtype) ? a_scale.data<Fp8Scale>()->inverse * b_scale.data<Fp8Scale>()->inverse : 1;

  const int64_t across = ceil_div(b.count, tile);
  for (int64_t index = blockIdx.x; index < ceil_div(a.count, tile) * across; index += gridDim.x) {
    const int64_t top = index / across * tile;
    const int64_t first = index % across * tile;
    const auto sums = multiply_tile(a, b, top, first, by_group ? size : left.shape[1]);
#pragma unroll
    for (int s = 0; s < per_thread * per_thread; ++s) {
      if (top + row_of(s) >= a.count || first + column_of(s) >= b.count) continue;
      Result* to = result + (top + row_of(s)) * b.count + first + column_of(s);
      store_one(to, accumulate ? scale * sums[s] + load_one(to) : scale * sums[s]);
    }
  }
}

}  // namespace

void multiply_groups_portably(const Factors<In>& factors, bool accumulate, const Out& y) {
  const int64_t tiles = ceil_div(y.shape[-2], tile) * ceil_div(y.shape[-1], tile);
  const dim3 grid(std::min<int64_t>(tiles, int64_t{2} * properties().multiProcessorCount), factors.starts.numel() - 1);
  with_float_type(y.dtype,
                  [&]<class T>(T) { multiply_kernel<T><<<grid, block_size, 0, stream()>>>(factors, accumulate, y); });
}

}  // namespace quern::cuda
