#include <quern/autograd/fused.h>
#include <quern/autograd/ops/checks.h>
#include <quern/autograd/products/feed_forward.h>
#include <quern/autograd/products/projection.h>
#include <quern/core/raw.h>

namespace quern {
namespace {

/// `layer` lacks only x and the residual.
Tensor run(const char* op, FeedForward layer, const Tensor& x, const Tensor& residual) {
  require_floating(op, x);
  require_same_device(op, x, {layer.down.front(), layer.down_bias, residual});
  const auto listed = [](const Tensor& bias) { return bias ? Tensors{bias} : Tensors{}; };
  const std::vector<int64_t> widths = check_projection(op, x, layer.up, listed(layer.up_bias), layer.stored_transposed);
  const Tensor& up = layer.up.front();
  const Tensor& down = layer.down.front();
  require(widths.back() == widths.front() && down && down.dtype() == up.dtype() &&
              down.shape() == Shape{up.size(1), up.size(0)},
          "{}: the weights {}, {} and {} do not fit each other", op, up, layer.up.back(), down);
  require(!layer.down_bias || layer.down_bias.shape() == Shape{x.size(-1)},
          "{}: the bias {} does not fit the weight {}", op, layer.down_bias, down);
  require(x.numel() > 0 && up.numel() > 0, "{}: the input {} or the weight {} is empty", op, x, up);

  layer.x = cast(x, up.dtype());
  if (residual && (residual.shape() != x.shape() || residual.dtype() != up.dtype())) return layer.record(op) + residual;
  layer.residual = residual;
  return layer.record(op);
}

}  // namespace

Tensor swiglu(const Tensor& x) {
  require_floating("swiglu", x);
  require_dimension("swiglu", x, -1);
  require(x.size(-1) % 2 == 0, "swiglu: the last dimension of {} is odd", x);
  const Tensor rows = raw::dense_rows(x);
  const Tensor y = Tensor::empty(x.shape().with(-1, x.size(-1) / 2), x.dtype(), x.device());
  kernels::activate(Unit::swiglu, {.a = rows}, {}, {}, {}, {.rows = raw::as_rows(y)});
  return record("swiglu", {x}, y, [x = Saved(rows), shape = x.shape()](const Tensor& dy, Slots dx) {
    const Tensor gradient = raw::empty_like(*x);
    kernels::activate_backward(Unit::swiglu, {.a = raw::dense_rows(dy)}, {}, *x, {.rows = gradient}, {}, {}, {});
    dx[0]->add(raw::reshape(gradient, shape));
  });
}

Tensor swiglu_mlp(const Tensor& x, const Tensor& gate, const Tensor& up, const Tensor& down, const Tensor& residual) {
  return run("swiglu_mlp", {.unit = Unit::swiglu, .up = {gate, up}, .down = {down}}, x, residual);
}

Tensor gelu_mlp(const Tensor& x, const Tensor& up, const Tensor& up_bias, const Tensor& down, const Tensor& down_bias,
                const LinearOptions& options) {
  const FeedForward layer{.unit = Unit::gelu_tanh,
                          .up = {up},
                          .down = {down},
                          .up_bias = up_bias,
                          .down_bias = down_bias,
                          .stored_transposed = options.transposed};
  return run("gelu_mlp", layer, x, options.residual);
}

}  // namespace quern
