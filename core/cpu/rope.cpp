#include <algorithm>

#include <quern/core/cpu/floats.h>
#include <quern/core/cpu/rows.h>
#include <quern/core/kernels/rope.h>

namespace quern::cpu {
namespace {

/// Turns one head by the angles in `table`, or back with a `direction` of -1.
void rotate(const float* x, const float* table, float direction, float* y, int64_t dim) {
  const int64_t half = dim / 2;
#pragma omp simd
  for (int64_t i = 0; i < half; ++i) {
    const float first = x[i];
    const float second = x[half + i];
    const float cosine = table[i];
    const float sine = direction * table[half + i];
    y[i] = first * cosine - second * sine;
    y[half + i] = second * cosine + first * sine;
  }
}

/// Over heads [begin, end) of the whole tensor: copies those that do not turn, and calls
/// `turn(offset, angles, is_key)` on the rest.
template <class Turn>
void for_each_head(const RopeSpec& spec, const FloatInput& from, const In& table, const FloatOutput& to, int64_t begin,
                   int64_t end, Turn turn) {
  const Shape& shape = from.view().shape;
  const int64_t dim = shape[3];
  for (int64_t i = begin; i < end; ++i) {
    const int64_t head = i % shape[2];
    const int64_t position = i / shape[2] % shape[1];
    if (head < spec.query_heads + spec.key_heads) {
      turn(i * dim, table.data<float>() + position * dim, head >= spec.query_heads);
    } else if (from.data() != to.data()) {
      std::copy_n(from.at(i * dim), dim, to.at(i * dim));
    }
  }
}

}  // namespace

void rope(RopeSpec spec, In x, In table, In query_weight, In key_weight, Out y) {
  const FloatInput input(x);
  const FloatInput query(query_weight);
  const FloatInput key(key_weight);
  const FloatOutput output(y);
  const int64_t dim = x.shape[3];
  parallel_for(x.numel() / dim, dim, [&](int64_t begin, int64_t end) {
    for_each_head(spec, input, table, output, begin, end, [&](int64_t at, const float* angles, bool is_key) {
      if (query) norm_row({.eps = spec.eps}, input.at(at), (is_key ? key : query).data(), output.at(at), dim);
      rotate(query ? output.at(at) : input.at(at), angles, 1, output.at(at), dim);
    });
  });
  output.store();
}

void rope_backward(RopeSpec spec, In x, In table, In query_weight, In key_weight, In dy, Out dx, Out sums) {
  const FloatInput input(x);
  const FloatInput query(query_weight);
  const FloatInput key(key_weight);
  const FloatInput incoming(dy);
  const FloatOutput outgoing(dx);
  const int64_t dim = dy.shape[3];
  const std::span total(sums.data<float>(), sums ? sums.numel() : 0);
  parallel_sum(dy.numel() / dim, dim, total, [&](int64_t begin, int64_t end, float* partial) {
    for_each_head(spec, incoming, table, outgoing, begin, end, [&](int64_t at, const float* angles, bool is_key) {
      float* grad = outgoing.at(at);
      rotate(incoming.at(at), angles, -1, grad, dim);
      if (!query) return;
      float* weight_grad = sums ? partial + (is_key ? dim : 0) : nullptr;
      norm_backward_row({.eps = spec.eps}, input.at(at), (is_key ? key : query).data(), grad, grad, weight_grad, dim);
    });
  });
  outgoing.store();
}

}  // namespace quern::cpu
