#include <utility>

#include <quern/core/cuda/context.h>
#include <quern/core/cuda/grouped/problem.h>
#include <quern/core/kernels/grouped_matmul.h>

namespace quern::cuda {
namespace {

template <class Byte>
GroupedMatrix<Byte> shared_rows(const View<Byte>& x) {
  return {.bytes = x.bytes, .dtype = x.dtype, .row_stride = x.shape[1], .column_stride = 1, .start_stride = x.shape[1]};
}

template <class Byte>
GroupedMatrix<Byte> stacked(const View<Byte>& x) {
  return {.bytes = x.bytes,
          .dtype = x.dtype,
          .row_stride = x.strides[1],
          .column_stride = x.strides[2],
          .group_stride = x.strides[0]};
}

/// As the tensor memory accelerator needs.
template <class Byte>
bool is_aligned(const GroupedMatrix<Byte>& x) {
  const auto whole = [&](int64_t stride) { return stride * size_of(x.dtype) % 16 == 0; };
  return reinterpret_cast<uintptr_t>(x.bytes) % 16 == 0 && whole(x.leading_dimension()) && whole(x.group_stride);
}

bool suits_cutlass(const GroupedProblem& problem) {
  return properties().major == 9 && problem.a.dtype == DType::bf16 && is_aligned(problem.a) && is_aligned(problem.b) &&
         is_aligned(problem.y);
}

void multiply(const GroupedProblem& problem) {
  if (!suits_cutlass(problem)) {
    multiply_portably(problem);
  } else if (problem.sums_rows) {
    multiply_columns_by_rows(problem);
  } else if (problem.b.column_stride == 1) {
    multiply_rows_by_rows(problem);
  } else {
    multiply_rows_by_columns(problem);
  }
}

}  // namespace

void grouped_matmul(In a, In b, In starts, Out y) {
  multiply({.a = shared_rows(a),
            .b = stacked(b),
            .y = shared_rows(y),
            .starts = starts.data<int32_t>(),
            .groups = b.shape[0],
            .largest = {.m = a.shape[0], .n = y.shape[1], .k = a.shape[1]}});
}

void grouped_outer_product(In a, In b, In starts, bool accumulate, Out y) {
  GroupedProblem problem{.a = shared_rows(a),
                         .b = shared_rows(b),
                         .y = stacked(y),
                         .starts = starts.data<int32_t>(),
                         .groups = y.shape[0],
                         .largest = {.m = a.shape[1], .n = b.shape[1], .k = a.shape[0]},
                         .sums_rows = true,
                         .accumulate = accumulate};
  std::swap(problem.a.row_stride, problem.a.column_stride);
  if (!accumulate) clear_idle_groups(problem);
  multiply(problem);
}

}  // namespace quern::cuda
