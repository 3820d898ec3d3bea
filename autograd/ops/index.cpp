#include <quern/autograd/function.h>
#include <quern/autograd/ops.h>
#include <quern/autograd/ops/checks.h>
#include <quern/core/kernels/elementwise.h>
#include <quern/core/kernels/index.h>
#include <quern/core/raw.h>

namespace quern {
namespace {

Tensor dense(const Tensor& x, const Shape& shape) { return raw::reshape(raw::contiguous(x), shape); }

}  // namespace

Tensor arange(int64_t count, Device device) {
  require(count <= INT32_MAX, "arange: {} does not fit i32", count);
  Tensor y = Tensor::empty({count}, DType::i32, device);
  kernels::iota(y);
  return y;
}

Tensor take_rows(const Tensor& table, const Tensor& ids) {
  require_indices("take_rows", ids);
  require_dimension("take_rows", table, 0);
  require_same_device("take_rows", table, {ids});
  const Shape row = table.shape().without(0);
  const Shape all{table.size(0), row.numel()};
  const Shape taken{ids.numel(), row.numel()};
  Shape shape = ids.shape();
  for (const int64_t size : row) shape.push_back(size);

  const Tensor list = dense(ids, {ids.numel()});
  const Tensor y = Tensor::empty(shape, table.dtype(), table.device());
  kernels::take_rows(dense(table, all), list, raw::reshape(y, taken));
  return record("take_rows", {table}, y, [list = Saved(list), all, taken](const Tensor& dy, Slots dx) {
    dx[0]->scatter([&](const Tensor& total) {
      if (dy.numel() > 0) kernels::add_rows(dense(dy, taken), *list, raw::reshape(total, all));
    });
  });
}

Tensor gather(const Tensor& x, int dim, const Tensor& index) {
  require_indices("gather", index);
  require_dimension("gather", x, dim);
  require_same_device("gather", x, {index});
  require(index.rank() == x.rank() && index.shape().without(dim) == x.shape().without(dim),
          "gather: {} and the index {} may differ only in dimension {}", x, index, dim);
  if (x.shape().axis(dim) != x.rank() - 1) {
    return transpose(gather(transpose(x, dim, -1), -1, transpose(index, dim, -1)), dim, -1);
  }
  const Tensor rows = raw::dense_rows(index);
  const Tensor y = Tensor::empty(index.shape(), x.dtype(), x.device());
  kernels::gather(raw::dense_rows(x), rows, raw::as_rows(y));
  return record("gather", {x}, y, [rows = Saved(rows)](const Tensor& dy, Slots dx) {
    dx[0]->scatter([&](const Tensor& total) {
      if (dy.numel() > 0) kernels::scatter_add(raw::dense_rows(dy), *rows, raw::as_rows(total));
    });
  });
}

}  // namespace quern
