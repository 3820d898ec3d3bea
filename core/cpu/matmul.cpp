#include <algorithm>

#include <quern/core/cpu/floats.h>
#include <quern/core/cpu/gemm.h>
#include <quern/core/cpu/parallel.h>
#include <quern/core/kernels/matmul.h>
#include <quern/core/portable.h>

namespace quern::cpu {
namespace {

struct Tile {
  int64_t rows = 0;
  int64_t columns = 0;
};

/// Each tile packs its operands anew, so tiles are large, unless there would be too few of them to share out.
Tile choose_tile(int64_t batch, int64_t rows, int64_t columns) {
  constexpr int64_t largest_area = int64_t{256} * 256;
  constexpr int64_t smallest_area = int64_t{64} * 128;
  constexpr int64_t enough_tiles = 4;
  Tile tile{.rows = rows, .columns = columns};
  for (int64_t tiles = batch; tile.rows * tile.columns > (tiles < enough_tiles ? smallest_area : largest_area);
       tiles *= 2) {
    int64_t& side = tile.rows >= tile.columns ? tile.rows : tile.columns;
    side = round_up(ceil_div(side, 2), 8);
  }
  return tile;
}

template <class Byte>
auto matrix(const Floats<Byte>& x, int64_t batch) {
  const View<Byte>& view = x.view();
  return Matrix{x.data() + batch * view.strides[0], view.shape[1], view.shape[2], view.strides[1], view.strides[2]};
}

}  // namespace

void matmul(In a, In b, In bias, In addend, Out y) {
  const FloatInput left(a);
  const FloatInput right(b);
  const FloatInput biases(bias);
  const FloatInput addends(addend);
  const FloatOutput output(y);
  const int64_t m = y.shape[1];
  const int64_t n = y.shape[2];
  const Tile tile = choose_tile(y.shape[0], m, n);
  const int64_t across = ceil_div(n, tile.columns);
  const int64_t tiles = ceil_div(m, tile.rows) * across;

  const auto multiply_tile = [&](int64_t batch, int64_t top, int64_t first) {
    const int64_t rows = std::min(tile.rows, m - top);
    const int64_t columns = std::min(tile.columns, n - first);
    const Matrix<float> total = matrix(output, batch).slice_rows(top, rows).slice_columns(first, columns);
    if (!addends) set_zero(total);
    for (int64_t row = 0; row < rows; ++row) {
      const float* start = addends ? matrix(addends, batch).row(top + row) + first : total.row(row);
      if (start != total.row(row)) std::copy_n(start, columns, total.row(row));
      if (biases) add_to(total.row(row), biases.at(first), columns);
    }
    add_product(matrix(left, batch).slice_rows(top, rows), matrix(right, batch).slice_columns(first, columns), total);
  };
  const int64_t cost = tile.rows * tile.columns * ceil_div(a.shape[2], 16);
  parallel_for(y.shape[0] * tiles, cost, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      multiply_tile(i / tiles, i % tiles / across * tile.rows, i % across * tile.columns);
    }
  });
  output.store();
}

}  // namespace quern::cpu
