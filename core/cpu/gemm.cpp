// Eigen's general product packs both operands, and its register block is narrow, which halves the speed of a layer's
// small matrices. Here a is read where it lies, and only a panel of b is packed, on Eigen's portable vectors.

// GCC takes the deliberately undefined vectors in its own AVX-512 intrinsics for mistakes, once they are inlined.
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wignored-attributes"  // of a vector type that is a template's argument
#endif

#include <algorithm>
#include <array>

#include <Eigen/Core>

#include <quern/core/cpu/gemm.h>
#include <quern/core/cpu/parallel.h>

namespace quern::cpu {
namespace {

namespace simd = Eigen::internal;
using Vector = simd::packet_traits<float>::type;
using Input = Matrix<const float>;

constexpr int64_t vector_size = simd::packet_traits<float>::size;
constexpr int block_rows = 6;
constexpr int max_vectors = EIGEN_ARCH_DEFAULT_NUMBER_OF_REGISTERS >= 32 ? 4 : 2;
constexpr int64_t panel_depth = 128;  ///< so that a panel stays in the first cache

/// `panel` gets b's rows, padded with zeros to `width`.
void pack(const Input& b, int64_t width, float* panel) {
  if (b.columns < width) std::fill_n(panel, b.rows * width, 0.F);
  const bool by_rows = b.column_stride == 1;
  const int64_t square_rows = by_rows ? 0 : b.rows / vector_size * vector_size;
  const int64_t square_columns = b.columns / vector_size * vector_size;
  for (int64_t k = 0; k < square_rows; k += vector_size) {
    for (int64_t j = 0; j < square_columns; j += vector_size) {
      simd::PacketBlock<Vector, vector_size> square;
      for (int i = 0; i < vector_size; ++i)
        square.packet[i] = simd::ploadu<Vector>(b.row(k) + (j + i) * b.column_stride);
      simd::ptranspose(square);
      for (int i = 0; i < vector_size; ++i) simd::pstore(panel + (k + i) * width + j, square.packet[i]);
    }
  }
  for (int64_t k = 0; k < b.rows; ++k) {
    if (by_rows) std::copy_n(b.row(k), b.columns, panel + k * width);
    for (int64_t j = k < square_rows ? square_columns : 0; !by_rows && j < b.columns; ++j)
      panel[k * width + j] = b.row(k)[j * b.column_stride];
  }
}

/// At most `block_rows` of y, whose sums stay in registers.
template <int vectors>
void add_block(const Input& a, const float* panel, const Matrix<float>& y) {
  std::array<const float*, block_rows> rows{};
  for (int i = 0; i < block_rows; ++i) rows[i] = a.row(std::min<int64_t>(i, a.rows - 1));
  Vector sums[block_rows][vectors] = {};
  for (int64_t k = 0; k < a.columns; ++k, panel += vectors * vector_size) {
#pragma GCC unroll 6
    for (int i = 0; i < block_rows; ++i) {
      const Vector factor = simd::pset1<Vector>(rows[i][k * a.column_stride]);
#pragma GCC unroll 4
      for (int v = 0; v < vectors; ++v)
        sums[i][v] = simd::pmadd(factor, simd::pload<Vector>(panel + v * vector_size), sums[i][v]);
    }
  }
#pragma GCC unroll 6
  for (int i = 0; i < block_rows; ++i) {
#pragma GCC unroll 4
    for (int v = 0; v < vectors; ++v) {
      const int64_t count = i < y.rows ? y.columns - v * vector_size : 0;
      if (count <= 0) continue;
      float* to = y.row(i) + v * vector_size;
      if (count >= vector_size) {
        simd::pstoreu(to, simd::padd(simd::ploadu<Vector>(to), sums[i][v]));
      } else {
        std::array<float, vector_size> edge{};
        simd::pstoreu(edge.data(), sums[i][v]);
        std::transform(to, to + count, edge.begin(), to, std::plus());
      }
    }
  }
}

template <int vectors>
void add_panels(const Input& a, const Input& b, const Matrix<float>& y) {
  if constexpr (vectors > 1) {
    if (y.columns <= vectors / 2 * vector_size) return add_panels<vectors / 2>(a, b, y);
  }
  alignas(Vector) float panel[panel_depth * vectors * vector_size];
  for (int64_t k = 0; k < b.rows; k += panel_depth) {
    const int64_t depth = std::min(panel_depth, b.rows - k);
    pack(b.slice_rows(k, depth), vectors * vector_size, panel);
    for (int64_t row = 0; row < y.rows; row += block_rows) {
      const int64_t count = std::min<int64_t>(block_rows, y.rows - row);
      add_block<vectors>(a.slice_rows(row, count).slice_columns(k, depth), panel, y.slice_rows(row, count));
    }
  }
}

}  // namespace

void add_product(const Input& a, const Input& b, const Matrix<float>& y) {
  if (y.rows == 1 && a.column_stride == 1 && b.row_stride == 1) {  // as in generation, where packing would cost most
    for (int64_t j = 0; j < y.columns; ++j) y.data[j] += dot(a.data, b.data + j * b.column_stride, a.columns);
    return;
  }
  for (int64_t first = 0; first < y.columns; first += max_vectors * vector_size) {
    const int64_t count = std::min(max_vectors * vector_size, y.columns - first);
    add_panels<max_vectors>(a, b.slice_columns(first, count), y.slice_columns(first, count));
  }
}

void set_zero(const Matrix<float>& y) {
  for (int64_t row = 0; row < y.rows; ++row) std::fill_n(y.row(row), y.columns, 0.F);
}

}  // namespace quern::cpu
