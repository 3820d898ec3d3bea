// Cross-entropy turns logits into their gradient in place, so probabilities are never stored. One read finds a row's
// maximum and sum together. The second walks backwards, to meet what the first left in cache before it is evicted.
#include <limits>

#include <quern/core/cuda/fault.cuh>
#include <quern/core/cuda/products/hopper.h>
#include <quern/core/cuda/reduce.cuh>
#include <quern/core/cuda/softmax.h>
#include <quern/core/kernels/elementwise.h>
#include <quern/core/kernels/math.h>

namespace quern::cuda {
namespace {

constexpr int loads_in_flight = 4;
constexpr float minus_infinity = -std::numeric_limits<float>::infinity();
constexpr float lowest = std::numeric_limits<float>::lowest();

/// The packs of a row that a thread loads together.
template <class T>
struct Tile {
  std::array<Pack<T>, loads_in_flight> packs;

  QUERN_DEVICE static int span() { return static_cast<int>(blockDim.x) * pack_size<T> * loads_in_flight; }
  QUERN_DEVICE static int column(int start, int u) {
    return start + static_cast<int>(u * blockDim.x + threadIdx.x) * pack_size<T>;
  }

  QUERN_DEVICE Tile(const T* row, int start, int width) {
#pragma unroll
    for (int u = 0; u < loads_in_flight; ++u) {
      packs[u] = load(row + column(start, u), width - column(start, u), minus_infinity);
    }
  }

  template <class F>
  QUERN_DEVICE void for_each(F visit) const {
#pragma unroll
    for (int e = 0; e < loads_in_flight * pack_size<T>; ++e) visit(packs[e / pack_size<T>][e % pack_size<T>]);
  }
};

struct Normalizer {
  float max;  ///< never minus infinity, whose difference from itself is NaN
  float sum;  ///< of exp(x - max)
};

template <class T>
QUERN_DEVICE Normalizer find_normalizer(const T* row, int width) {
  float max = lowest;
  float sum = 0;
  for (int start = 0; start < width; start += Tile<T>::span()) {
    const Tile<T> tile(row, start, width);
    const float previous = max;
    tile.for_each([&](float x) { max = fmaxf(max, x); });
    sum *= math::exp(previous - max);
    tile.for_each([&](float x) { sum += math::exp(x - max); });
  }
  const float row_max = reduce_row(max, lowest, [](float a, float b) { return fmaxf(a, b); });
  return {row_max, sum_row(sum * math::exp(max - row_max))};
}

/// to = function(from), from the last tile to the first.
template <class T, class F>
QUERN_DEVICE void transform_row(const T* from, T* to, int width, F function) {
  const int span = Tile<T>::span();
  for (int start = (width - 1) / span * span; start >= 0; start -= span) {
    const Tile<T> tile(from, start, width);
#pragma unroll
    for (int u = loads_in_flight - 1; u >= 0; --u) {
      const int column = Tile<T>::column(start, u);
      store(to + column, width - column, make_pack<T>([&](int i) { return function(tile.packs[u][i]); }));
    }
  }
}

template <class T>
__global__ void __launch_bounds__(max_block_size) softmax_kernel(const T* x, T* y, int64_t rows, int width, bool log) {
  const int64_t offset = row_index() * width;
  const Normalizer norm = find_normalizer(x + offset, row_index() < rows ? width : 0);
  if (row_index() >= rows) return;
  const float log_sum = logf(norm.sum);
  const float scale = 1 / norm.sum;
  transform_row(x + offset, y + offset, width,
                [&](float value) { return log ? value - norm.max - log_sum : math::exp(value - norm.max) * scale; });
}

template <class T>
__global__ void __launch_bounds__(max_block_size)
    softmax_backward_kernel(const T* output, const T* upstream, T* dx, int64_t rows, int width, bool log) {
  constexpr int n = pack_size<T>;
  const int64_t offset = row_index() * width;
  const int end = row_index() < rows ? width : 0;
  const int first = static_cast<int>(threadIdx.x) * n;
  const int step = static_cast<int>(blockDim.x) * n;

  float sum = 0;
  for (int column = first; column < end; column += step) {
    const auto y = load(output + offset + column, end - column);
    const auto dy = load(upstream + offset + column, end - column);
    for (int i = 0; i < n; ++i) sum += log ? dy[i] : dy[i] * y[i];
  }
  sum = sum_row(sum);
  for (int column = first; column < end; column += step) {
    const auto y = load(output + offset + column, end - column);
    const auto dy = load(upstream + offset + column, end - column);
    const auto grad = make_pack<T>([&](int i) { return log ? dy[i] - math::exp(y[i]) * sum : y[i] * (dy[i] - sum); });
    store(dx + offset + column, end - column, grad);
  }
}

template <class T>
__global__ void __launch_bounds__(max_block_size)
    cross_entropy_kernel(T* logits, int64_t stride, const int32_t* targets, float* losses, int64_t rows, int width,
                         bool differentiate, const int32_t* wanted, IndexFault* fault) {
  if (wanted && *wanted == 0) return;
  constexpr int n = pack_size<T>;
  const int64_t row = row_index();
  logits += row * stride;
  const int target = row < rows ? targets[row] : -1;
  const bool counts = target >= 0 && check_index(target, width, fault);
  // Only the thread whose packs hold the target touches it, so no other can overwrite it first.
  const bool holds_target = counts && target / n % blockDim.x == threadIdx.x;
  const float target_logit = holds_target ? load_one(logits + target) : 0;

  const Normalizer norm = find_normalizer(logits, counts ? width : 0);
  if (row >= rows) return;
  if (!counts) {
    if (threadIdx.x == 0) losses[row] = 0;
    for (int column = threadIdx.x * n; differentiate && column < width; column += blockDim.x * n) {
      store(logits + column, width - column, Pack<T>{});
    }
    return;
  }

  if (holds_target) losses[row] = logf(norm.sum) + (norm.max - target_logit);
  if (!differentiate) return;
  const float scale = 1 / norm.sum;
  const auto probability = [&](float logit) { return math::exp(logit - norm.max) * scale; };
  transform_row(logits, logits, width, probability);
  if (holds_target) store_one(logits + target, probability(target_logit) - 1);
}

/// A long row gets a thread for every 16 packs. The rows that a multiprocessor has open then about fill its L1 cache.
template <class T>
dim3 block_for(int width) {
  const int64_t packs = ceil_div(width, pack_size<T>);
  const int64_t for_short_row = std::min<int64_t>(ceil_div(packs, loads_in_flight), warp_size);
  return row_block(std::bit_ceil<uint64_t>(std::max(for_short_row, ceil_div(packs, 16))));
}

int checked_width(const Shape& shape) {
  constexpr int64_t max_width = int64_t{1} << 30U;
  require(shape[-1] <= max_width, "softmax: width {} is over {}", shape[-1], max_width);
  return static_cast<int>(shape[-1]);
}

}  // namespace

void softmax(In x, Out y, bool log) {
  const int width = checked_width(x.shape);
  const int64_t rows = x.numel() / width;
  with_float_type(x.dtype, [&]<class T>(T) {
    const dim3 block = block_for<T>(width);
    softmax_kernel<<<blocks_for(rows, block.y), block, 0, stream()>>>(x.data<T>(), y.data<T>(), rows, width, log);
  });
}

void softmax_backward(In y, In dy, Out dx, bool log) {
  const int width = checked_width(y.shape);
  const int64_t rows = y.numel() / width;
  with_float_type(y.dtype, [&]<class T>(T) {
    const dim3 block = block_for<T>(width);
    softmax_backward_kernel<<<blocks_for(rows, block.y), block, 0, stream()>>>(y.data<T>(), dy.data<T>(), dx.data<T>(),
                                                                               rows, width, log);
  });
}

void cross_entropy_if(const int32_t* wanted, const Out& logits, const In& targets, const Out& losses,
                      bool differentiate) {
  const int width = checked_width(logits.shape);
  const int64_t rows = logits.shape[0];
  with_float_type(logits.dtype, [&]<class T>(T) {
    const dim3 block = block_for<T>(width);
    cross_entropy_kernel<<<blocks_for(rows, block.y), block, 0, stream()>>>(
        logits.data<T>(), logits.strides[0], targets.data<int32_t>(), losses.data<float>(), rows, width, differentiate,
        wanted, index_fault("cross_entropy"));
  });
}

void cross_entropy(Out logits, In targets, Out losses, bool differentiate) {
  cross_entropy_if(nullptr, logits, targets, losses, differentiate);
}

void head_loss(In x, In weight, In targets, Out losses, Out gradient, Out scales) {
  if (hopper::head_loss(x, weight, targets, losses, gradient, scales)) return;
  product({x, weight, {}, {}, {}}, {}, {}, gradient);
  cross_entropy(gradient, targets, losses, true);
  fill(1, scales);
}

}  // namespace quern::cuda
