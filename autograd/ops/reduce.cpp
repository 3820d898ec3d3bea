#include <limits>

#include <quern/autograd/function.h>
#include <quern/autograd/ops.h>
#include <quern/autograd/ops/checks.h>
#include <quern/core/kernels/reduce.h>
#include <quern/core/kernels/softmax.h>
#include <quern/core/raw.h>

namespace quern {
namespace {

/// Sums dimensions [first, last) down to size 1.
Tensor sum_run(const Tensor& x, int first, int last, DType dtype) {
  Shape parts{1, 1, 1};  // before, in and after the run
  Shape shape = x.shape();
  for (int d = 0; d < x.rank(); ++d) parts[int{d >= first} + int{d >= last}] *= shape[d];
  for (int d = first; d < last; ++d) shape[d] = 1;
  const Tensor y = parts[1] == 0 ? Tensor::zeros(shape, dtype, x.device()) : Tensor::empty(shape, dtype, x.device());
  if (parts[1] > 0) kernels::sum(raw::reshape(raw::contiguous(x), parts), raw::reshape(y, parts.without(1)), false);
  return record("sum", {x}, y, [full = x.shape()](const Tensor& dy, Slots dx) { dx[0]->add(raw::expand(dy, full)); });
}

void require_reducible(const char* op, const Tensor& x, int dim) {
  require_floating(op, x);
  require_dimension(op, x, dim);
}

/// For a reduction that picks one of the values.
void require_values(const char* op, const Tensor& x, int dim) {
  require_reducible(op, x, dim);
  require(x.size(dim) > 0, "{}: dimension {} of {} is empty", op, dim, x);
}

Tensor drop_unless(bool keep_dim, const Tensor& x, int dim) { return keep_dim ? x : squeeze(x, dim); }

Tensor softmax_of(const char* op, const Tensor& x, int dim, bool log) {
  require_reducible(op, x, dim);
  if (x.shape().axis(dim) != x.rank() - 1) return transpose(softmax_of(op, transpose(x, dim, -1), -1, log), dim, -1);
  const Tensor y = raw::empty_like(x);
  kernels::softmax(raw::dense_rows(x), raw::as_rows(y), log);
  return record(op, {x}, y, [y = Saved(y), log](const Tensor& dy, Slots dx) {
    const Tensor gradient = raw::empty_like(dy);
    kernels::softmax_backward(raw::as_rows(*y), raw::dense_rows(dy), raw::as_rows(gradient), log);
    dx[0]->add(gradient);
  });
}

}  // namespace

Tensor sum(const Tensor& x) {
  require_floating("sum", x);
  return reshape(sum_run(x, 0, x.rank(), DType::f32), {});
}

Tensor mean(const Tensor& x) {
  require_floating("mean", x);
  return sum(x) / static_cast<double>(x.numel());
}

Tensor sum(const Tensor& x, int dim, bool keep_dim) {
  require_reducible("sum", x, dim);
  const int axis = x.shape().axis(dim);
  return drop_unless(keep_dim, sum_run(x, axis, axis + 1, x.dtype()), dim);
}

Tensor mean(const Tensor& x, int dim, bool keep_dim) {
  require_reducible("mean", x, dim);
  return sum(x, dim, keep_dim) / static_cast<double>(x.size(dim));
}

Tensor sum_to(const Tensor& x, const Shape& shape) {
  require_floating("sum_to", x);
  if (x.shape() == shape) return x;
  require(broadcast("sum_to", shape, x.shape()) == x.shape(), "sum_to: {} does not broadcast to {}", shape, x);
  const auto is_summed = [&](int d) { return d < x.rank() - shape.rank() || shape[d - x.rank()] != x.shape()[d]; };
  Tensor y = x;
  for (int first = 0; first < x.rank(); ++first) {
    int last = first;
    while (last < x.rank() && is_summed(last)) ++last;
    if (last > first) y = sum_run(y, first, last, DType::f32);
    first = last;
  }
  return cast(reshape(y, shape), x.dtype());
}

Tensor argmax(const Tensor& x, int dim, bool keep_dim) {
  require_values("argmax", x, dim);
  const Tensor rows = raw::contiguous(raw::transpose(x, dim, -1));
  const Tensor index = Tensor::empty(rows.shape().with(-1, 1), DType::i32, x.device());
  kernels::argmax(raw::as_rows(rows), raw::reshape(index, {index.numel()}));
  return drop_unless(keep_dim, raw::transpose(index, dim, -1), dim);
}

Tensor max(const Tensor& x, int dim, bool keep_dim) {
  require_values("max", x, dim);
  return drop_unless(keep_dim, gather(x, dim, argmax(x, dim, true)), dim);
}

Tensor min(const Tensor& x, int dim, bool keep_dim) {
  require_values("min", x, dim);
  return drop_unless(keep_dim, gather(x, dim, argmax(-detach(x), dim, true)), dim);
}

Tensor logsumexp(const Tensor& x, int dim, bool keep_dim) {
  require_values("logsumexp", x, dim);
  constexpr double limit = std::numeric_limits<float>::max();
  const Tensor wide = cast(x, DType::f32);
  const Tensor largest = clamp(max(detach(wide), dim, true), -limit, limit);
  return drop_unless(keep_dim, cast(log(sum(exp(wide - largest), dim, true)) + largest, x.dtype()), dim);
}

Tensor softmax(const Tensor& x, int dim) { return softmax_of("softmax", x, dim, false); }

Tensor log_softmax(const Tensor& x, int dim) { return softmax_of("log_softmax", x, dim, true); }

}  // namespace quern
