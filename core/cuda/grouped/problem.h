// The products y = a b of all groups, in the one form that every kernel takes.
#pragma once

#include <cstddef>

#include <quern/core/dtype.h>
#include <quern/core/portable.h>

namespace quern::cuda {

/// Strides are in elements.
template <class Byte>
struct GroupedMatrix {
  Byte* bytes = nullptr;
  DType dtype = DType::f32;
  int64_t row_stride = 0;
  int64_t column_stride = 0;
  int64_t group_stride = 0;  ///< for a stack of matrices
  int64_t start_stride = 0;  ///< for a matrix of which each group has some rows

  template <class T>
  QUERN_PORTABLE T* of_group(int64_t group, const int32_t* starts) const {
    return reinterpret_cast<T*>(bytes) + group * group_stride + starts[group] * start_stride;
  }
  QUERN_PORTABLE int64_t leading_dimension() const { return row_stride > column_stride ? row_stride : column_stride; }
};

struct ProductSize {
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
};

struct GroupedProblem {
  GroupedMatrix<const std::byte> a;
  GroupedMatrix<const std::byte> b;
  GroupedMatrix<std::byte> y;
  const int32_t* starts = nullptr;
  int64_t groups = 0;
  ProductSize largest;     ///< of a group that has every row
  bool sums_rows = false;  ///< a group's rows are its k, and not its m
  bool accumulate = false;

  /// An idle group has nothing to write, and k is never 0.
  QUERN_PORTABLE ProductSize size(int64_t group) const {
    const int64_t rows = starts[group + 1] - starts[group];
    return sums_rows && rows > 0 ? ProductSize{largest.m, largest.n, rows} : ProductSize{rows, largest.n, largest.k};
  }
};

/// For any problem, on any GPU.
void multiply_portably(const GroupedProblem& problem);
/// Zeroes the dense f32 y of each idle group.
void clear_idle_groups(const GroupedProblem& problem);

// For bf16 on Hopper, where every row or column begins at a multiple of 16 bytes. They are named for the layouts of
// a and b; y is row-major, and f32 only in the last.
void multiply_rows_by_columns(const GroupedProblem& problem);
void multiply_rows_by_rows(const GroupedProblem& problem);
void multiply_columns_by_rows(const GroupedProblem& problem);

}  // namespace quern::cuda
