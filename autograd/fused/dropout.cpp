#include <quern/autograd/function.h>
#include <quern/autograd/fused.h>
#include <quern/autograd/fused/mask.h>
#include <quern/autograd/ops/checks.h>
#include <quern/core/kernels/random.h>
#include <quern/core/raw.h>

namespace quern {

Tensor dropout(const Tensor& x, double probability, const Tensor& residual) {
  require_floating("dropout", x);
  require_same_device("dropout", x, {residual});
  if (residual && (residual.shape() != x.shape() || residual.dtype() != x.dtype()))
    return dropout(x, probability) + residual;
  const DrawnMask drawn = draw_mask(probability, x.numel());
  if (drawn.mask.probability == 0) return residual ? x + residual : x;

  const Tensor y = raw::empty_like(x);
  kernels::dropout(drawn.mask, drawn.step, raw::contiguous(x), residual ? raw::contiguous(residual) : Tensor(), y);
  return record("dropout", {x, residual}, y, [mask = drawn.mask, step = Saved(drawn.step)](const Tensor& dy, Slots dx) {
    if (dx[1]) dx[1]->add(dy);
    if (!dx[0]) return;
    dx[0]->write(dy.dtype(), [&](const Tensor& out, const Tensor& addend) {
      kernels::dropout(mask, *step, raw::contiguous(dy), addend, out);
    });
  });
}

}  // namespace quern
