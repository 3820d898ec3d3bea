#include <algorithm>

#include <quern/core/cpu/floats.h>
#include <quern/core/cpu/fp8.h>
#include <quern/core/cpu/parallel.h>
#include <quern/core/kernels/matmul.h>
#include <quern/core/kernels/products.h>

namespace quern::cpu {
namespace {

int64_t start_of(const In& starts, int64_t group) { return starts.data<int32_t>()[group]; }

int64_t rows_in_use(const Factors<In>& factors, int64_t rows) {
  return factors.starts ? start_of(factors.starts, factors.starts.numel() - 1) : rows;
}

/// One row of `hidden`, or of its gradient, as a unit sees it.
template <class U>
U::Parts parts_at(const float* row, int64_t width, int64_t i) {
  if constexpr (U::parts == 2) return {row[i], row[width + i]};
  return {row[i]};
}

}  // namespace

void product(Factors<In> factors, In bias, In addend, Out y) {
  const Decoded left(factors.a, factors.a_scale);
  const Decoded right(factors.b, factors.b_scale);
  const In a = left.view().slice(0, 0, y.shape[0]).stacked();
  const In b = right.view().slice(-2, 0, y.shape[1]).stacked().transposed();
  if (!factors.starts) matmul(a, b, bias, addend.stacked(), y.stacked());
  for (int64_t group = 0; factors.starts && group < b.shape[0]; ++group) {
    const int64_t begin = start_of(factors.starts, group);
    const int64_t end = start_of(factors.starts, group + 1);
    if (begin < end)
      matmul(a.slice(1, begin, end), b.slice(0, group, group + 1), {}, {}, y.stacked().slice(1, begin, end));
  }
}

void product_by_group(Factors<In> factors, bool accumulate, Out y) {
  const Decoded a(factors.a, factors.a_scale);
  const Decoded b(factors.b, factors.b_scale);
  for (int64_t group = 0; group < y.shape[0]; ++group) {
    const auto terms = [&](const Decoded& x) {
      return x.view().slice(1, start_of(factors.starts, group), start_of(factors.starts, group + 1)).stacked();
    };
    const Out total = y.slice(0, group, group + 1);
    if (terms(a).numel() > 0) {
      matmul(terms(a), terms(b).transposed(), {}, accumulate ? as_input(total) : In(), total);
    } else if (!accumulate) {
      std::fill_n(total.data<float>(), total.numel(), 0.F);
    }
  }
}

void activate(Unit unit, Factors<In> factors, In bias, In weights, Out hidden, Operand<Out> y) {
  if (factors.b) product(factors, bias, {}, hidden);
  const In source = factors.b ? as_input(hidden) : factors.a;
  const int64_t rows = rows_in_use(factors, source.shape[0]);
  if (rows == 0) return;
  const int64_t width = source.shape[1] / parts_of(unit);
  const FloatInput input(source.slice(0, 0, rows));
  const OperandOutput output(y, rows, width);
  with_unit(unit, [&]<class U>(U) {
    parallel_for(rows, 2 * width, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        const float* x = input.at(row * U::parts * width);
        const float weight = weights ? weights.data<float>()[row] : 1;
        float* result = output.row(row);
#pragma omp simd
        for (int64_t i = 0; i < width; ++i) result[i] = weight * U::value(parts_at<U>(x, width, i));
      }
    });
  });
  output.store();
}

void activate_backward(Unit unit, Factors<In> factors, In weights, In hidden, Operand<Out> dhidden, Operand<Out> y,
                       Out dbias, Out dweights) {
  const int64_t rows = rows_in_use(factors, hidden.shape[0]);
  if (rows == 0) return;
  const int64_t width = hidden.shape[1] / parts_of(unit);
  const OperandOutput values(y, rows, width);
  In dy = factors.a;
  if (factors.b) {
    const Out room{reinterpret_cast<std::byte*>(values.row(0)), DType::f32, {rows, width}, {width, 1}};
    product(factors, {}, {}, room);
    dy = as_input(room);
  }
  const FloatInput incoming(dy);
  const FloatInput input(hidden.slice(0, 0, rows));
  const OperandOutput outgoing(dhidden, rows, hidden.shape[1]);

  const auto differentiate = [&]<class U>(U, int64_t row) {
    const float* x = input.at(row * U::parts * width);
    const float* grad = incoming.at(row * width);
    const float weight = weights ? weights.data<float>()[row] : 1;
    if (dweights)
      dweights.data<float>()[row] =
          sum_of(width, [=](int64_t i) { return grad[i] * U::value(parts_at<U>(x, width, i)); });
    float* dx = outgoing.row(row);
    float* value = values.row(row);
#pragma omp simd
    for (int64_t i = 0; i < width; ++i) {
      const typename U::Parts parts = parts_at<U>(x, width, i);
      const typename U::Parts slopes = U::slopes(parts);
      const float scaled = weight * grad[i];
      value[i] = weight * U::value(parts);
      dx[i] = scaled * slopes[0];
      if constexpr (U::parts == 2) dx[width + i] = scaled * slopes[1];
    }
  };
  const std::span<float> total(dbias.data<float>(), dbias ? dbias.numel() : 0);
  parallel_sum(rows, 4 * width, total, [&](int64_t begin, int64_t end, float* partial) {
    for (int64_t row = begin; row < end; ++row) {
      with_unit(unit, [&](auto chosen) { differentiate(chosen, row); });
      add_to(partial, outgoing.row(row), std::ssize(total));
    }
  });
  outgoing.store();
  values.store();
}

}  // namespace quern::cpu
