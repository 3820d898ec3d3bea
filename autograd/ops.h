// The general differentiable ops. Elementwise ones broadcast as NumPy does, and mixing bf16 with f32 gives f32.
// Maths is on floating-point tensors: convert integers with `cast` first. A negative dimension counts from the end.
#pragma once

#include <quern/autograd/gradient.h>
#include <quern/core/tensor.h>

namespace quern {

// Elementwise

Tensor operator+(const Tensor& a, const Tensor& b);
Tensor operator-(const Tensor& a, const Tensor& b);
Tensor operator*(const Tensor& a, const Tensor& b);
Tensor operator/(const Tensor& a, const Tensor& b);
Tensor operator+(const Tensor& a, double b);
Tensor operator*(const Tensor& a, double b);
Tensor pow(const Tensor& x, double exponent);

inline Tensor operator-(const Tensor& x) { return x * -1; }
inline Tensor operator-(const Tensor& a, double b) { return a + -b; }
inline Tensor operator/(const Tensor& a, double b) { return a * (1 / b); }
inline Tensor operator+(double a, const Tensor& b) { return b + a; }
inline Tensor operator-(double a, const Tensor& b) { return -b + a; }
inline Tensor operator*(double a, const Tensor& b) { return b * a; }
inline Tensor operator/(double a, const Tensor& b) { return pow(b, -1) * a; }

Tensor abs(const Tensor& x);
Tensor exp(const Tensor& x);
Tensor log(const Tensor& x);
Tensor sqrt(const Tensor& x);
Tensor sin(const Tensor& x);
Tensor cos(const Tensor& x);
Tensor tanh(const Tensor& x);
Tensor sigmoid(const Tensor& x);
Tensor silu(const Tensor& x);
Tensor gelu(const Tensor& x);
Tensor gelu_tanh(const Tensor& x);
Tensor relu(const Tensor& x);
Tensor clamp(const Tensor& x, double low, double high);
Tensor maximum(const Tensor& a, const Tensor& b);
Tensor minimum(const Tensor& a, const Tensor& b);

/// 1 where it holds and 0 elsewhere, with no gradient.
Tensor less(const Tensor& a, const Tensor& b);
Tensor equal(const Tensor& a, const Tensor& b);
/// `a` where the condition, of any dtype, is not 0, and `b` elsewhere.
Tensor where(const Tensor& condition, const Tensor& a, const Tensor& b);
Tensor cast(const Tensor& x, DType dtype);

// Reductions. Those over a whole tensor give an f32 scalar; the others drop `dim`, unless told to keep it.

Tensor sum(const Tensor& x);
Tensor mean(const Tensor& x);
Tensor sum(const Tensor& x, int dim, bool keep_dim = false);
Tensor mean(const Tensor& x, int dim, bool keep_dim = false);
/// Among equal values, the first gets the gradient.
Tensor max(const Tensor& x, int dim, bool keep_dim = false);
Tensor min(const Tensor& x, int dim, bool keep_dim = false);
Tensor argmax(const Tensor& x, int dim, bool keep_dim = false);
Tensor logsumexp(const Tensor& x, int dim, bool keep_dim = false);
/// The reverse of broadcasting: sums over the dimensions in which `shape` broadcasts to x's.
Tensor sum_to(const Tensor& x, const Shape& shape);

Tensor softmax(const Tensor& x, int dim = -1);
Tensor log_softmax(const Tensor& x, int dim = -1);

/// [..., m, k] times [..., k, n], with the leading dimensions broadcast.
Tensor matmul(const Tensor& a, const Tensor& b);

// Shapes. These give views, except `concat`, `stack`, and a `reshape` that the strides do not allow.

/// One size may be -1.
Tensor reshape(const Tensor& x, const Shape& shape);
Tensor unsqueeze(const Tensor& x, int dim);
Tensor squeeze(const Tensor& x, int dim);
Tensor transpose(const Tensor& x, int a = -2, int b = -1);
Tensor permute(const Tensor& x, const Shape& order);
Tensor expand(const Tensor& x, const Shape& shape);
Tensor slice(const Tensor& x, int dim, int64_t begin, int64_t end);
Tensors split(const Tensor& x, int dim, const std::vector<int64_t>& sizes);
Tensor concat(const Tensors& parts, int dim = 0);
Tensor stack(const Tensors& parts, int dim = 0);

// Indexing. Indices are i32; one that is out of range is an error at the next read.

/// 0, 1, ..., count - 1.
Tensor arange(int64_t count, Device device = default_device());
/// The rows of `table` that `ids` name, with shape [ids' shape..., table's shape without its first size...].
Tensor take_rows(const Tensor& table, const Tensor& ids);
/// x at `index` along `dim`. The index has x's shape in every other dimension, and the result has the index's.
Tensor gather(const Tensor& x, int dim, const Tensor& index);

}  // namespace quern
