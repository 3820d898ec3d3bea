// What several kernels do to one row of floats. A row that is written may be one that is read.
#pragma once

#include <cmath>

#include <quern/core/cpu/parallel.h>
#include <quern/core/kernels/math.h>
#include <quern/core/kernels/norm.h>
#include <quern/core/kernels/philox.h>

namespace quern::cpu {

/// The log of the sum of exponentials, in two parts: adding them would round away the second under a large first.
struct LogSumExp {
  float largest = 0;
  float log_sum = 0;
};

inline LogSumExp log_sum_exp(const float* x, int64_t width) {
  const float top = largest(x, width);
  return {.largest = top, .log_sum = std::log(sum_of(width, [=](int64_t i) { return math::exp(x[i] - top); }))};
}

inline LogSumExp softmax_row(const float* x, float* y, int64_t width) {
  const float top = largest(x, width);
#pragma omp simd
  for (int64_t i = 0; i < width; ++i) y[i] = math::exp(x[i] - top);
  const float sum = sum_of(width, [=](int64_t i) { return y[i]; });
  const float scale = 1 / sum;
  for (int64_t i = 0; i < width; ++i) y[i] *= scale;
  return {.largest = top, .log_sum = std::log(sum)};
}

/// dx = scale * y * (dy - dy . y)
inline void softmax_backward_row(const float* y, const float* dy, float* dx, int64_t width, float scale = 1) {
  const float mean = dot(y, dy, width);
#pragma omp simd
  for (int64_t i = 0; i < width; ++i) dx[i] = scale * y[i] * (dy[i] - mean);
}

void norm_row(NormSpec spec, const float* x, const float* weight, float* y, int64_t width);
/// Sets dx, and adds to `weight_grad` unless that is null.
void norm_backward_row(NormSpec spec, const float* x, const float* weight, const float* dy, float* dx,
                       float* weight_grad, int64_t width);

/// What dropout multiplies the tensor's elements [first, first + count) by.
void dropout_factors(const DropoutMask& mask, const In& step, int64_t first, int64_t count, float* factors);

}  // namespace quern::cpu
