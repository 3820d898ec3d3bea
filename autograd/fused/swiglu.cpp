#include <quern/autograd/function.h>
#include <quern/autograd/fused.h>
#include <quern/autograd/ops/checks.h>
#include <quern/core/kernels/elementwise.h>
#include <quern/core/raw.h>

namespace quern {

Tensor swiglu(const Tensor& x) {
  require_floating("swiglu", x);
  require(x.size(-1) % 2 == 0, "swiglu: the last dimension of {} is odd", x);
  const Tensor dense = raw::contiguous(x);
  const Tensor y = Tensor::empty(x.shape().with(-1, x.size(-1) / 2), x.dtype(), x.device());
  kernels::swiglu(raw::as_rows(dense), raw::as_rows(y));
  return record("swiglu", {x}, y, [x = Saved(dense)](const Tensor& dy, Slots dx) {
    const Tensor gradient = raw::empty_like(*x);
    kernels::swiglu_backward(raw::as_rows(*x), raw::as_rows(raw::contiguous(dy)), raw::as_rows(gradient));
    dx[0]->add(gradient);
  });
}

}  // namespace quern
