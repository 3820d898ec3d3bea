#include <quern/autograd/function.h>
#include <quern/autograd/ops.h>
#include <quern/autograd/ops/checks.h>
#include <quern/autograd/ops/gemm.h>
#include <quern/core/kernels/matmul.h>
#include <quern/core/raw.h>

namespace quern {
namespace {

bool has_dense_rows(const Tensor& x) {
  return (x.size(-1) == 1 || x.strides()[-1] == 1) && (x.size(-2) == 1 || x.strides()[-2] >= x.size(-1));
}

/// [batch, rows, columns], row-major or, if that is allowed, column-major.
Tensor as_stack(const Tensor& x, bool may_be_transposed) {
  if (!x) return {};
  const Tensor stack = raw::reshape(x, {x.shape().without(-1).without(-1).numel(), x.size(-2), x.size(-1)});
  return has_dense_rows(stack) || (may_be_transposed && has_dense_rows(raw::transpose(stack))) ? stack
                                                                                               : raw::clone(stack);
}

/// Both have the same leading dimensions.
Tensor multiply(const Tensor& a, const Tensor& b) {
  const Tensor y = Tensor::empty(a.shape().with(-1, b.size(-1)), a.dtype(), a.device());
  gemm(a, b, y);
  return record("matmul", {a, b}, y, [a = Saved(a), b = Saved(b)](const Tensor& dy, Slots dx) {
    if (dx[0])
      dx[0]->write([&](const Tensor& out, const Tensor& addend) { gemm(dy, raw::transpose(*b), out, addend); });
    if (dx[1])
      dx[1]->write([&](const Tensor& out, const Tensor& addend) { gemm(raw::transpose(*a), dy, out, addend); });
  });
}

Tensor with_batch(const Tensor& x, Shape batch) {
  batch.push_back(x.size(-2));
  batch.push_back(x.size(-1));
  return batch == x.shape() ? x : expand(x, batch);
}

}  // namespace

void gemm(const Tensor& a, const Tensor& b, const Tensor& y, const Tensor& addend, const Tensor& bias) {
  if (a.size(-1) == 0) {  // a sum of no terms, such as a weight's gradient from an empty batch
    raw::copy(addend ? addend : Tensor::zeros({}, y.dtype(), y.device()), y);
    if (bias) raw::add_to(y, bias);
    return;
  }
  kernels::matmul(as_stack(a, true), as_stack(b, true), bias ? raw::contiguous(bias) : Tensor(),
                  as_stack(addend, false), as_stack(y, false));
}

Tensor matmul(const Tensor& a, const Tensor& b) {
  const DType dtype = common_dtype("matmul", a, b);
  require(a.rank() >= 2 && b.rank() >= 2 && a.size(-1) == b.size(-2),
          "matmul: {} and {} are not [..., m, k] and [..., k, n]", a, b);
  if (a.rank() > 2 && b.rank() == 2) {
    // One tall product, so that b's gradient is never made once per batch entry.
    return reshape(matmul(reshape(a, {a.shape().without(-1).numel(), a.size(-1)}), b), a.shape().with(-1, b.size(-1)));
  }
  const Shape batch = broadcast("matmul", a.shape().without(-1).without(-1), b.shape().without(-1).without(-1));
  return multiply(with_batch(cast(a, dtype), batch), with_batch(cast(b, dtype), batch));
}

}  // namespace quern
