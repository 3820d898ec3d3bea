#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include <quern/core/cpu/floats.h>
#include <quern/core/cpu/parallel.h>
#include <quern/core/kernels/reduce.h>
#include <quern/core/portable.h>

namespace quern::cpu {
namespace {

/// Chunks are added up in double, so that the error does not grow with the length.
template <class Term>
float long_sum(int64_t count, Term term) {
  if (count <= chunk_cost) return sum_of(count, term);
  std::vector<double> partials(ceil_div(count, chunk_cost));
  parallel_for(count, 1, [&](int64_t begin, int64_t end) {
    partials[begin / chunk_cost] = sum_of(end - begin, [=](int64_t i) { return term(begin + i); });
  });
  return static_cast<float>(std::ranges::fold_left(partials, 0.0, std::plus()));
}

void sum_rows(const float* x, int64_t rows, std::span<float> total) {
  const int64_t width = std::ssize(total);
  if (width == 1) {
    total[0] = long_sum(rows, [=](int64_t i) { return x[i]; });
    return;
  }
  parallel_sum(rows, width, total, [&](int64_t begin, int64_t end, float* partial) {
    for (int64_t row = begin; row < end; ++row) add_to(partial, x + row * width, width);
  });
}

}  // namespace

void sum(In x, Out y, bool accumulate) {
  const FloatInput input(x);
  const FloatOutput output(y, /*load=*/accumulate);
  const int64_t rows = x.shape[1];
  const int64_t width = x.shape[2];
  parallel_for(x.shape[0], rows * width, [&](int64_t begin, int64_t end) {
    std::vector<float> total(width);
    for (int64_t outer = begin; outer < end; ++outer) {
      sum_rows(input.at(outer * rows * width), rows, total);
      if (accumulate) add_to(total.data(), output.at(outer * width), width);
      std::ranges::copy(total, output.at(outer * width));
    }
  });
  output.store();
}

void sum_squares(In x, Out total, bool accumulate) {
  const float* values = x.data<float>();
  const float squares = long_sum(x.numel(), [=](int64_t i) { return values[i] * values[i]; });
  float& result = *total.data<float>();
  result = accumulate ? result + squares : squares;
}

void argmax(In x, Out index) {
  const FloatInput input(x);
  const int64_t width = x.shape[-1];
  const auto less = [](float a, float b) { return a < b || (std::isnan(b) && !std::isnan(a)); };
  parallel_for(x.numel() / width, width, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const float* values = input.at(row * width);
      index.data<int32_t>()[row] = static_cast<int32_t>(std::max_element(values, values + width, less) - values);
    }
  });
}

}  // namespace quern::cpu
