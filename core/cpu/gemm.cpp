#define EIGEN_DONT_PARALLELIZE
// Eigen's path for tiny products rounds differently at different addresses.
#define EIGEN_GEMM_TO_COEFFBASED_THRESHOLD 0
// Room for a tile's packed operands. From the heap they would be paged in anew for each product.
#define EIGEN_STACK_ALLOCATION_LIMIT 524288

// GCC takes the deliberately undefined vectors in its own AVX-512 intrinsics for mistakes, once they are inlined.
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif

#include <algorithm>

#include <Eigen/Core>

#include <quern/core/cpu/gemm.h>

namespace quern::cpu {
namespace {

template <int Order>
using Dense = Eigen::Matrix<float, Eigen::Dynamic, Eigen::Dynamic, Order>;
template <class Plain>
using Strided = Eigen::Map<Plain, Eigen::Unaligned, Eigen::OuterStride<>>;

template <class Body>
void with_map(const Matrix<const float>& x, Body body) {
  if (x.column_stride == 1 || x.columns == 1) {
    body(Strided<const Dense<Eigen::RowMajor>>(x.data, x.rows, x.columns, Eigen::OuterStride<>(x.row_stride)));
  } else {
    body(Strided<const Dense<Eigen::ColMajor>>(x.data, x.rows, x.columns, Eigen::OuterStride<>(x.column_stride)));
  }
}

}  // namespace

void add_product(const Matrix<const float>& a, const Matrix<const float>& b, const Matrix<float>& y) {
  Strided<Dense<Eigen::RowMajor>> total(y.data, y.rows, y.columns, Eigen::OuterStride<>(y.row_stride));
  with_map(a, [&](const auto& left) { with_map(b, [&](const auto& right) { total.noalias() += left * right; }); });
}

void set_zero(const Matrix<float>& y) {
  for (int64_t row = 0; row < y.rows; ++row) std::fill_n(y.row(row), y.columns, 0.F);
}

}  // namespace quern::cpu
