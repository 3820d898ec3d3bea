// Both moves go by token, so a token's own row crosses memory once and not once for each choice, and sums need no
// atomics. Rows with no source cost one index each.
#include <quern/core/cuda/pack.cuh>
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

/// A warp for each row, since most need nothing.
template <class T>
__global__ void clear_padding_kernel(Packs<T> packs, const int32_t* sources, T* rows) {
  const int64_t row = thread_index() / warp_size;
  if (row >= packs.rows || sources[row] >= 0) return;
  for (int64_t column = threadIdx.x % warp_size * pack_size<T>; column < packs.width;
       column += warp_size * pack_size<T>) {
    store(rows + row * packs.width + column, packs.width - column, Pack<T>{});
  }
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
    clear_padding_kernel<<<blocks_for(packs.rows * warp_size), block_size, 0, stream()>>>(
        packs, sources.data<int32_t>(), rows.data<T>());
  });
}

void collect_rows(In rows, In places, In addend, Out x) {
  with_float_type(x.dtype, [&]<class T>(T) {
    const Packs<T> packs(x.shape);
    collect_kernel<<<packs.blocks(), block_size, 0, stream()>>>(packs, rows.data<T>(), places.data<int32_t>(),
                                                                places.shape[1], addend.data<T>(), x.data<T>());
  });
}

}  // namespace quern::cuda
