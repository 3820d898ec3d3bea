#include <algorithm>

#include <quern/core/cpu/floats.h>
#include <quern/core/cpu/rows.h>
#include <quern/core/kernels/products.h>
#include <quern/core/kernels/softmax.h>

namespace quern::cpu {
namespace {

void log_softmax_row(const float* x, float* y, int64_t width) {
  const LogSumExp total = log_sum_exp(x, width);
  for (int64_t i = 0; i < width; ++i) y[i] = x[i] - total.largest - total.log_sum;
}

void log_softmax_backward_row(const float* y, const float* dy, float* dx, int64_t width) {
  const float total = sum_of(width, [=](int64_t i) { return dy[i]; });
#pragma omp simd
  for (int64_t i = 0; i < width; ++i) dx[i] = dy[i] - math::exp(y[i]) * total;
}

float cross_entropy_row(float* logits, int32_t target, int64_t width, bool differentiate) {
  if (target < 0) {
    if (differentiate) std::fill_n(logits, width, 0.F);
    return 0;
  }
  const float chosen = logits[target];
  const LogSumExp total = differentiate ? softmax_row(logits, logits, width) : log_sum_exp(logits, width);
  if (differentiate) logits[target] -= 1;
  return total.largest - chosen + total.log_sum;
}

}  // namespace

void softmax(In x, Out y, bool log) {
  const FloatInput input(x);
  const FloatOutput output(y);
  const int64_t width = x.shape[-1];
  parallel_for(x.numel() / width, width, [&](int64_t begin, int64_t end) {
    for (int64_t at = begin * width; at < end * width; at += width) {
      if (log) {
        log_softmax_row(input.at(at), output.at(at), width);
      } else {
        softmax_row(input.at(at), output.at(at), width);
      }
    }
  });
  output.store();
}

void softmax_backward(In y, In dy, Out dx, bool log) {
  const FloatInput result(y);
  const FloatInput incoming(dy);
  const FloatOutput outgoing(dx);
  const int64_t width = y.shape[-1];
  parallel_for(y.numel() / width, width, [&](int64_t begin, int64_t end) {
    for (int64_t at = begin * width; at < end * width; at += width) {
      if (log) {
        log_softmax_backward_row(result.at(at), incoming.at(at), outgoing.at(at), width);
      } else {
        softmax_backward_row(result.at(at), incoming.at(at), outgoing.at(at), width);
      }
    }
  });
  outgoing.store();
}

void cross_entropy(Out logits, In targets, Out losses, bool differentiate) {
  const int64_t width = logits.shape[1];
  const std::span wanted(targets.data<int32_t>(), logits.shape[0]);
  const int32_t highest = std::ranges::max(wanted);
  require(highest < width, "cross_entropy: index {} is out of range for size {}", highest, width);

  const FloatOutput scores(logits, /*load=*/true);
  parallel_for(logits.shape[0], width, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      float* values = scores.at(row * scores.view().strides[0]);
      losses.data<float>()[row] = cross_entropy_row(values, wanted[row], width, differentiate);
    }
  });
  if (differentiate) scores.store();
}

void head_loss(In x, In weight, In targets, Out losses, Out gradient, Out scales) {
  product({x, weight}, {}, {}, gradient);
  cross_entropy(gradient, targets, losses, true);
  std::fill_n(scales.data<float>(), scales.numel(), 1.F);
}

}  // namespace quern::cpu
