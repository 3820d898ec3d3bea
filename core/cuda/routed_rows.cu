// Both moves go by token, so a token's own row crosses memory once and not once for each choice, and sums need no
// atomics. Rows with no source cost one index each.
#include <quern/core/cuda/reduce.cuh>
#include <quern/core/kernels/routed_rows.h>

namespace quern::cuda {
namespace {

/// A thread for each pack of a matrix.
template <class T>
struct Packs {
  int64_t rows;
  int64_t width;

  explicit Packs(const Shape& shape) : rows(shape[0]), width(shape[1]) {}

  QUERN_PORTABLE int64_t in_row() const { return ceil_div(width, pack_size<T>); }
  unsigned blocks() const { return blocks_for(rows * in_row()); }

  /// Calls `visit` with this thread's row and column, and what is left of the row.
  template <class F>
  QUERN_DEVICE void with_own(F visit) const {
    const int64_t row = thread_index() / in_row();
    const int64_t column = (thread_index() - row * in_row()) * pack_size<T>;
    if (row < rows) visit(row, column, width - column);
  }
};

template <class T>
__global__ void spread_kernel(Packs<T> packs, const T* x, const int32_t* places, int64_t k, T* rows) {
  packs.with_own([&](int64_t token, int64_t column, int64_t count) {
    const auto pack = load(x + token * packs.width + column, count);
    for (int64_t j = 0; j < k; ++j) {
      const int64_t place = __ldg(places + token * k + j);
      if (place >= 0) store(rows + place * packs.width + column, count, pack);
    }
  });
}

template <class T>
__global__ void clear_padding_kernel(Packs<T> packs, const int32_t* sources, T* rows) {
  packs.with_own([&](int64_t row, int64_t column, int64_t count) {
    if (sources[row] < 0) store(rows + row * packs.width + column, count, Pack<T>{});
  });
}

template <class T>
__global__ void collect_kernel(Packs<T> packs, const T* rows, const int32_t* places, int64_t k, const T* addend, T* x) {
  constexpr int in_flight = 4;
  packs.with_own([&](int64_t token, int64_t column, int64_t count) {
    const int64_t own = token * packs.width + column;
    const auto extra = addend ? load(addend + own, count) : Pack<T>{};
    Floats<pack_size<T>> total{};
    for (int64_t first = 0; first < k; first += in_flight) {
      std::array<int32_t, in_flight> from;
      std::array<Pack<T>, in_flight> terms;
#pragma unroll
      for (int j = 0; j < in_flight; ++j) from[j] = first + j < k ? places[token * k + first + j] : -1;
#pragma unroll
      for (int j = 0; j < in_flight; ++j) {
        terms[j] = load(rows + from[j] * packs.width + column, from[j] < 0 ? 0 : count);
      }
#pragma unroll
      for (int j = 0; j < in_flight; ++j) {
#pragma unroll
        for (int i = 0; i < pack_size<T>; ++i) total[i] += terms[j][i];
      }
    }
    store(x + own, count, make_pack<T>([&](int i) { return total[i] + extra[i]; }));
  });
}

template <class T>
__global__ void weighted_swiglu_kernel(Packs<T> packs, const T* hidden, const float* weights, const int32_t* sources,
                                       T* y) {
  packs.with_own([&](int64_t row, int64_t column, int64_t count) {
    const int64_t source = sources[row];
    if (source < 0) return;
    const T* from = hidden + 2 * row * packs.width + column;
    const float weight = weights[source];
    const auto up = load(from + packs.width, count);
    const auto gate = load(from, count);
    store(y + row * packs.width + column, count,
          make_pack<T>([&](int i) { return WeightedSwiglu{gate[i], up[i], weight}.value(); }));
  });
}

template <class T>
__global__ void __launch_bounds__(max_block_size)
    weighted_swiglu_backward_kernel(T* hidden, const float* weights, const int32_t* sources, T* dy, float* dweights,
                                    int64_t rows, int64_t width) {
  constexpr int n = pack_size<T>;
  const int64_t row = row_index();
  const int64_t source = row < rows ? sources[row] : -1;
  float dweight = 0;
  for (int64_t column = threadIdx.x * n; source >= 0 && column < width; column += blockDim.x * n) {
    T* gates = hidden + 2 * row * width + column;
    T* grads = dy + row * width + column;
    const int64_t count = width - column;
    const float weight = weights[source];
    const auto grad = load(grads, count);
    const auto up = load(gates + width, count);
    const auto gate = load(gates, count);
    const auto element = [&](int i) { return WeightedSwiglu{gate[i], up[i], weight}; };
#pragma unroll
    for (int i = 0; i < n; ++i) dweight += grad[i] * element(i).unweighted();
    store(gates, count, make_pack<T>([&](int i) { return element(i).dgate(grad[i]); }));
    store(gates + width, count, make_pack<T>([&](int i) { return element(i).dup(grad[i]); }));
    store(grads, count, make_pack<T>([&](int i) { return element(i).value(); }));
  }
  dweight = sum_row(dweight);
  if (dweights && source >= 0 && threadIdx.x == 0) dweights[source] = dweight;
}

}  // namespace

void spread_rows(In x, In places, Out rows) {
  with_float_type(x.dtype, [&]<class T>(T) {
    const Packs<T> packs(x.shape);
    spread_kernel<<<packs.blocks(), block_size, 0, stream()>>>(packs, x.data<T>(), places.data<int32_t>(),
                                                               places.shape[1], rows.data<T>());
  });
}

void clear_padding(In sources, Out rows) {
  with_float_type(rows.dtype, [&]<class T>(T) {
    const Packs<T> packs(rows.shape);
    clear_padding_kernel<<<packs.blocks(), block_size, 0, stream()>>>(packs, sources.data<int32_t>(), rows.data<T>());
  });
}

void collect_rows(In rows, In places, In addend, Out x) {
  with_float_type(x.dtype, [&]<class T>(T) {
    const Packs<T> packs(x.shape);
    collect_kernel<<<packs.blocks(), block_size, 0, stream()>>>(packs, rows.data<T>(), places.data<int32_t>(),
                                                                places.shape[1], addend.data<T>(), x.data<T>());
  });
}

void weighted_swiglu(In hidden, In weights, In sources, Out y) {
  with_float_type(y.dtype, [&]<class T>(T) {
    const Packs<T> packs(y.shape);
    weighted_swiglu_kernel<<<packs.blocks(), block_size, 0, stream()>>>(packs, hidden.data<T>(), weights.data<float>(),
                                                                        sources.data<int32_t>(), y.data<T>());
  });
}

void weighted_swiglu_backward(Out hidden, In weights, In sources, Out dy, Out dweights) {
  with_float_type(dy.dtype, [&]<class T>(T) {
    const dim3 block = row_block(ceil_div(dy.shape[1], pack_size<T>));
    weighted_swiglu_backward_kernel<<<blocks_for(dy.shape[0], block.y), block, 0, stream()>>>(
        hidden.data<T>(), weights.data<float>(), sources.data<int32_t>(), dy.data<T>(), dweights.data<float>(),
        dy.shape[0], dy.shape[1]);
  });
}

}  // namespace quern::cuda
