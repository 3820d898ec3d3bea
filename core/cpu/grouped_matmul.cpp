#include <algorithm>

#include <quern/core/kernels/grouped_matmul.h>
#include <quern/core/kernels/matmul.h>

namespace quern::cpu {
namespace {

// These two give a batch of one, for `matmul`.

template <class Byte>
View<Byte> rows_of(const View<Byte>& x, const In& starts, int64_t group) {
  const int64_t begin = starts.data<int32_t>()[group];
  const int64_t end = starts.data<int32_t>()[group + 1];
  const int64_t width = x.shape[1];
  return {x.bytes + begin * width * size_of(x.dtype), x.dtype, {1, end - begin, width}, {0, width, 1}};
}

template <class Byte>
View<Byte> matrix_of(const View<Byte>& stack, int64_t group) {
  return {stack.bytes + group * stack.strides[0] * size_of(stack.dtype), stack.dtype, stack.shape.with(0, 1),
          stack.strides};
}

}  // namespace

void grouped_matmul(In a, In b, In starts, Out y) {
  for (int64_t group = 0; group < b.shape[0]; ++group) {
    const In rows = rows_of(a, starts, group);
    if (rows.numel() > 0) matmul(rows, matrix_of(b, group), {}, {}, rows_of(y, starts, group));
  }
}

void grouped_outer_product(In a, In b, In starts, bool accumulate, Out y) {
  for (int64_t group = 0; group < y.shape[0]; ++group) {
    In columns = rows_of(a, starts, group);
    std::swap(columns.shape[1], columns.shape[2]);
    std::swap(columns.strides[1], columns.strides[2]);
    const Out total = matrix_of(y, group);
    if (columns.numel() > 0) {
      matmul(columns, rows_of(b, starts, group), {}, accumulate ? as_input(total) : In(), total);
    } else if (!accumulate) {
      std::fill_n(total.data<float>(), total.numel(), 0.F);
    }
  }
}

}  // namespace quern::cpu
