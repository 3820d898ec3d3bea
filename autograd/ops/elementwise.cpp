#include <limits>

#include <quern/autograd/function.h>
#include <quern/autograd/ops.h>
#include <quern/autograd/ops/checks.h>
#include <quern/core/kernels/elementwise.h>
#include <quern/core/raw.h>

namespace quern {
namespace {

Tensor map(const char* op, const fn::Unary& function, const Tensor& x) {
  require_floating(op, x);
  Tensor y = raw::empty_like(x);
  kernels::unary.as(op)(function, x, y);
  return y;
}

Tensor map(const char* op, const fn::Binary& function, const Tensor& a, const Tensor& b) {
  const DType dtype = common_dtype(op, a, b);
  Tensor y = Tensor::empty(broadcast(op, a.shape(), b.shape()), dtype, a.device());
  kernels::binary.as(op)(function, raw::expand(a, y.shape()), raw::expand(b, y.shape()), y);
  return y;
}

Tensor unary(const char* op, const fn::Unary& function, const Tensor& x) {
  return record(op, {x}, map(op, function, x), [function, x = Saved(x)](const Tensor& dy, Slots dx) {
    const Tensor gradient = raw::empty_like(dy);
    kernels::unary_backward(function, *x, dy, gradient);
    dx[0]->add(gradient);
  });
}

/// Saves `x` only if `other`'s gradient will need it.
Saved saved_for(const Tensor& other, const Tensor& x) { return wants_gradient(other) ? Saved(x) : Saved(); }

Tensor zero_like(const Tensor& x) { return Tensor::zeros({}, x.dtype(), x.device()); }

/// `a`, but `b` where it is better or is NaN, so that a NaN on either side shows.
Tensor unless(const Tensor& better, const Tensor& a, const Tensor& b) { return where(equal(b, b) - better, a, b); }

}  // namespace

Tensor operator+(const Tensor& a, const Tensor& b) {
  return record("+", {a, b}, map("+", fn::Add{}, a, b), [a = a.shape(), b = b.shape()](const Tensor& dy, Slots dx) {
    if (dx[0]) dx[0]->add(sum_to(dy, a));
    if (dx[1]) dx[1]->add(sum_to(dy, b));
  });
}

Tensor operator-(const Tensor& a, const Tensor& b) {
  return record("-", {a, b}, map("-", fn::Subtract{}, a, b),
                [a = a.shape(), b = b.shape()](const Tensor& dy, Slots dx) {
                  if (dx[0]) dx[0]->add(sum_to(dy, a));
                  if (dx[1]) dx[1]->add(-sum_to(dy, b));
                });
}

Tensor operator*(const Tensor& a, const Tensor& b) {
  return record(
      "*", {a, b}, map("*", fn::Multiply{}, a, b),
      [a_shape = a.shape(), b_shape = b.shape(), a = saved_for(b, a), b = saved_for(a, b)](const Tensor& dy, Slots dx) {
        if (dx[0]) dx[0]->add(sum_to(dy * *b, a_shape));
        if (dx[1]) dx[1]->add(sum_to(dy * *a, b_shape));
      });
}

Tensor operator/(const Tensor& a, const Tensor& b) {
  const Tensor y = map("/", fn::Divide{}, a, b);
  return record("/", {a, b}, y, [a = a.shape(), y = saved_for(b, y), b = Saved(b)](const Tensor& dy, Slots dx) {
    const Tensor quotient = dy / *b;
    if (dx[0]) dx[0]->add(sum_to(quotient, a));
    if (dx[1]) dx[1]->add(-sum_to(quotient * *y, (*b).shape()));
  });
}

Tensor operator+(const Tensor& a, double b) {
  const Tensor y = map("+", fn::Affine{.shift = static_cast<float>(b)}, a);
  return record("+", {a}, y, [](const Tensor& dy, Slots dx) { dx[0]->add(dy); });
}

Tensor operator*(const Tensor& a, double b) {
  const Tensor y = map("*", fn::Affine{.scale = static_cast<float>(b)}, a);
  return record("*", {a}, y, [b](const Tensor& dy, Slots dx) { dx[0]->add(dy * b); });
}

Tensor pow(const Tensor& x, double exponent) { return unary("pow", fn::Power{static_cast<float>(exponent)}, x); }
Tensor abs(const Tensor& x) { return unary("abs", fn::Abs{}, x); }
Tensor exp(const Tensor& x) { return unary("exp", fn::Exp{}, x); }
Tensor log(const Tensor& x) { return unary("log", fn::Log{}, x); }
Tensor sqrt(const Tensor& x) { return unary("sqrt", fn::Sqrt{}, x); }
Tensor sin(const Tensor& x) { return unary("sin", fn::Sin{}, x); }
Tensor cos(const Tensor& x) { return unary("cos", fn::Cos{}, x); }
Tensor tanh(const Tensor& x) { return unary("tanh", fn::Tanh{}, x); }
Tensor sigmoid(const Tensor& x) { return unary("sigmoid", fn::Sigmoid{}, x); }
Tensor silu(const Tensor& x) { return unary("silu", fn::Silu{}, x); }
Tensor gelu(const Tensor& x) { return unary("gelu", fn::Gelu{}, x); }
Tensor gelu_tanh(const Tensor& x) { return unary("gelu_tanh", fn::GeluTanh{}, x); }
Tensor relu(const Tensor& x) { return unary("relu", fn::Clamp{0, std::numeric_limits<float>::infinity()}, x); }

Tensor clamp(const Tensor& x, double low, double high) {
  require(low <= high, "clamp: the low bound {} is above the high bound {}", low, high);
  return unary("clamp", fn::Clamp{static_cast<float>(low), static_cast<float>(high)}, x);
}

Tensor maximum(const Tensor& a, const Tensor& b) { return unless(map("maximum", fn::Less{}, a, b), a, b); }
Tensor minimum(const Tensor& a, const Tensor& b) { return unless(map("minimum", fn::Less{}, b, a), a, b); }

Tensor less(const Tensor& a, const Tensor& b) { return map("less", fn::Less{}, a, b); }
Tensor equal(const Tensor& a, const Tensor& b) { return map("equal", fn::Equal{}, a, b); }

Tensor where(const Tensor& condition, const Tensor& a, const Tensor& b) {
  require_present("where", condition);
  const DType dtype = common_dtype("where", a, b);
  require_same_device("where", a, {condition});
  const Shape shape = broadcast("where", condition.shape(), broadcast("where", a.shape(), b.shape()));
  const Tensor y = Tensor::empty(shape, dtype, a.device());
  kernels::ternary(fn::Select{}, raw::expand(condition, shape), raw::expand(a, shape), raw::expand(b, shape), y);
  return record("where", {a, b}, y,
                [chosen = Saved(condition), a = a.shape(), b = b.shape()](const Tensor& dy, Slots dx) {
                  if (dx[0]) dx[0]->add(sum_to(where(*chosen, dy, zero_like(dy)), a));
                  if (dx[1]) dx[1]->add(sum_to(where(*chosen, zero_like(dy), dy), b));
                });
}

Tensor cast(const Tensor& x, DType dtype) {
  require(x && !is_fp8(dtype), "cast: {} cannot become {}", x, dtype);
  if (x.dtype() == dtype) return x;
  return record("cast", {x}, raw::cast(x, dtype), [](const Tensor& dy, Slots dx) { dx[0]->add(dy); });
}

}  // namespace quern
