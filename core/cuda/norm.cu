// A row stays in registers from its statistics to its output, so it is read once and no statistics are stored.
// Backward also adds the residual's gradient, and keeps the weight's and bias's sums in registers over all its rows.
#include <quern/core/cuda/reduce.cuh>
#include <quern/core/kernels/norm.h>

namespace quern::cuda {
namespace {

/// A thread's share of a row: `elements` of them, in packs that are a block's width apart.
template <class T, int elements>
struct Share {
  static constexpr int n = pack_size<T>;
  static constexpr int pack_count = elements / n;

  std::array<Pack<T>, pack_count> packs;

  QUERN_DEVICE static int column(int p) { return static_cast<int>(p * blockDim.x + threadIdx.x) * n; }

  QUERN_DEVICE Share(const T* row, int width) {
#pragma unroll
    for (int p = 0; p < pack_count; ++p) packs[p] = load(row + column(p), width - column(p));
  }

  QUERN_DEVICE const Pack<T>& operator[](int p) const { return packs[p]; }

  /// Calls `visit` with each pack and place in it.
  template <class F>
  QUERN_DEVICE static void for_each(F visit) {
#pragma unroll
    for (int e = 0; e < elements; ++e) visit(e / n, e % n);
  }

  QUERN_DEVICE float row_sum() const {
    float sum = 0;
    for_each([&](int p, int i) { sum += packs[p][i]; });
    return sum_row(sum);
  }

  QUERN_DEVICE static void prefetch_from(const T* row, int width) {
    for (int p = 0; p < pack_count; ++p) {
      if (column(p) < width) prefetch(row + column(p));
    }
  }
};

constexpr int forward_elements = NormSpec::max_width / max_block_size;

template <class T>
__global__ void __launch_bounds__(max_block_size)
    norm_kernel(NormSpec spec, const T* input, const T* weight, const T* bias, T* output, int64_t rows, int width) {
  using Row = Share<T, forward_elements>;
  const int64_t offset = row_index() * width;
  const int end = row_index() < rows ? width : 0;
  const float per_element = 1 / static_cast<float>(width);

  const Row x(input + offset, end);
  const float mean = spec.center ? x.row_sum() * per_element : 0;
  float squares = 0;
  Row::for_each([&](int p, int i) {
    if (i < end - Row::column(p)) squares += (x[p][i] - mean) * (x[p][i] - mean);
  });
  const float scale = rsqrtf(sum_row(squares) * per_element + spec.eps);

#pragma unroll
  for (int p = 0; p < Row::pack_count; ++p) {
    const int column = Row::column(p);
    const auto w = load(weight + column, end - column);
    const auto b = load(bias + column, bias ? end - column : 0);
    const auto y = make_pack<T>([&](int i) { return (x[p][i] - mean) * scale * w[i] + b[i]; });
    store(output + offset + column, end - column, y);
  }
}

template <class T>
struct BackwardOperands {
  const T* x;
  const T* weight;
  const T* dy;
  const T* addend;
  T* dx;
  float* partials;  ///< [blocks, sum_count, width]
  int sum_count;
};

constexpr int backward_threads = 512;

template <class T, int elements>
__global__ void __launch_bounds__(backward_threads, 1)
    norm_backward_kernel(NormSpec spec, BackwardOperands<T> at, int64_t rows, int width) {
  using Row = Share<T, elements>;
  const float per_element = 1 / static_cast<float>(width);
  const int64_t stride = int64_t{gridDim.x} * blockDim.y;
  std::array<Floats<Row::n>, Row::pack_count> dweight{};
  std::array<Floats<Row::n>, Row::pack_count> dbias{};

  for (int64_t row = row_index(); row - threadIdx.y < rows; row += stride) {
    const int64_t offset = row * width;
    const int end = row < rows ? width : 0;
    const Row x(at.x + offset, end);
    const Row dy(at.dy + offset, end);
    const Row addend(at.addend + offset, at.addend ? end : 0);
    const Row weight(at.weight, end);
    if (row + stride < rows) {
      const int64_t next = offset + stride * width;
      Row::prefetch_from(at.x + next, width);
      Row::prefetch_from(at.dy + next, width);
      if (at.addend) Row::prefetch_from(at.addend + next, width);
    }

    const float mean = spec.center ? x.row_sum() * per_element : 0;
    Floats<3> sums{};
    Row::for_each([&](int p, int i) {
      const float centered = i < end - Row::column(p) ? x[p][i] - mean : 0;
      const float grad = dy[p][i] * weight[p][i];
      sums = {sums[0] + centered * centered, sums[1] + grad * centered, sums[2] + grad};
    });
    const auto [squares, products, grads] = sum_row(sums);
    const float scale = rsqrtf(squares * per_element + spec.eps);
    const float projection = products * per_element * scale;
    const float mean_grad = spec.center ? grads * per_element : 0;
    if (row >= rows) continue;

    const auto normed = [&](int p, int i) { return (x[p][i] - mean) * scale; };
    Row::for_each([&](int p, int i) {
      dweight[p][i] += dy[p][i] * normed(p, i);
      dbias[p][i] += dy[p][i];
    });
#pragma unroll
    for (int p = 0; p < Row::pack_count; ++p) {
      const auto dx = make_pack<T>([&](int i) {
        return scale * (dy[p][i] * weight[p][i] - mean_grad - normed(p, i) * projection) + addend[p][i];
      });
      store(at.dx + offset + Row::column(p), width - Row::column(p), dx);
    }
  }

  float* partials = at.partials + int64_t{blockIdx.x} * at.sum_count * width;
#pragma unroll
  for (int p = 0; p < Row::pack_count; ++p) {
    const int column = Row::column(p);
    if (at.sum_count > 0) store_column_sums(partials + column, width - column, dweight[p]);
    if (at.sum_count > 1) store_column_sums(partials + width + column, width - column, dbias[p]);
  }
}

template <int elements, class T>
void launch_backward(NormSpec spec, BackwardOperands<T> operands, int64_t rows, int width, const Out& sums) {
  const auto kernel = norm_backward_kernel<T, elements>;
  const dim3 block = row_block(ceil_div(width, elements));
  const unsigned blocks = resident_blocks(kernel, block, rows);
  if (sums) {
    operands.partials = scratch<float>(blocks * sums.numel());
    operands.sum_count = static_cast<int>(sums.numel() / width);
  }
  kernel<<<blocks, block, 0, stream()>>>(spec, operands, rows, width);
  if (sums) sum_partials(operands.partials, blocks, sums);
}

int checked_width(const In& x) {
  require(x.shape[-1] <= NormSpec::max_width, "norm: width {} is over {}", x.shape[-1], NormSpec::max_width);
  return static_cast<int>(x.shape[-1]);
}

}  // namespace

void norm(NormSpec spec, In x, In weight, In bias, Out y) {
  const int width = checked_width(x);
  const int64_t rows = x.numel() / width;
  const dim3 block = row_block(ceil_div(width, forward_elements));
  with_float_type(x.dtype, [&]<class T>(T) {
    norm_kernel<<<blocks_for(rows, block.y), block, 0, stream()>>>(spec, x.data<T>(), weight.data<T>(), bias.data<T>(),
                                                                   y.data<T>(), rows, width);
  });
}

void norm_backward(NormSpec spec, In x, In weight, In dy, In addend, Out dx, Out sums) {
  constexpr int elements = 16;
  const int width = checked_width(x);
  const int64_t rows = x.numel() / width;
  with_float_type(x.dtype, [&]<class T>(T) {
    const BackwardOperands<T> operands{
        x.data<T>(), weight.data<T>(), dy.data<T>(), addend.data<T>(), dx.data<T>(), nullptr, 0};
    if (width <= elements * backward_threads) return launch_backward<elements>(spec, operands, rows, width, sums);
    // Such a row and its sums outgrow a multiprocessor's registers, so this instance spills.
    launch_backward<NormSpec::max_width / backward_threads>(spec, operands, rows, width, sums);
  });
}

}  // namespace quern::cuda
