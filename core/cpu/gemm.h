// A matrix product on the calling thread. Only gemm.cpp includes Eigen, which is slow to compile.
#pragma once

#include <cstdint>

namespace quern::cpu {

/// Row-major or column-major: one of the strides is 1.
template <class T>
struct Matrix {
  T* data = nullptr;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t row_stride = 0;
  int64_t column_stride = 1;

  T* row(int64_t index) const { return data + index * row_stride; }
  Matrix slice_rows(int64_t first, int64_t count) const {
    return {row(first), count, columns, row_stride, column_stride};
  }
  Matrix slice_columns(int64_t first, int64_t count) const {
    return transposed().slice_rows(first, count).transposed();
  }
  Matrix transposed() const { return {data, columns, rows, column_stride, row_stride}; }
  Matrix<const T> as_const() const { return {data, rows, columns, row_stride, column_stride}; }
};

/// y += a b, for row-major y.
void add_product(const Matrix<const float>& a, const Matrix<const float>& b, const Matrix<float>& y);

/// For row-major y.
void set_zero(const Matrix<float>& y);

}  // namespace quern::cpu
