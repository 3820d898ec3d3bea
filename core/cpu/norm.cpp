#include <algorithm>
#include <cmath>
#include <vector>

#include <quern/core/cpu/floats.h>
#include <quern/core/cpu/rows.h>
#include <quern/core/kernels/norm.h>

namespace quern::cpu {
namespace {

struct Standardizer {
  float mean = 0;
  float scale = 1;
  float operator()(float x) const { return (x - mean) * scale; }
};

Standardizer measure(NormSpec spec, const float* x, int64_t width) {
  const auto count = static_cast<float>(width);
  const float mean = spec.center ? sum_of(width, [=](int64_t i) { return x[i]; }) / count : 0;
  const float variance = sum_of(width, [=](int64_t i) { return (x[i] - mean) * (x[i] - mean); }) / count;
  return {.mean = mean, .scale = 1 / std::sqrt(variance + spec.eps)};
}

}  // namespace

void norm_row(NormSpec spec, const float* x, const float* weight, float* y, int64_t width) {
  const Standardizer standard = measure(spec, x, width);
#pragma omp simd
  for (int64_t i = 0; i < width; ++i) y[i] = standard(x[i]) * weight[i];
}

void norm_backward_row(NormSpec spec, const float* x, const float* weight, const float* dy, float* dx,
                       float* weight_grad, int64_t width) {
  const Standardizer standard = measure(spec, x, width);
  const auto count = static_cast<float>(width);
  const float mean = spec.center ? dot(dy, weight, width) / count : 0;
  const float along_x = sum_of(width, [=](int64_t i) { return dy[i] * weight[i] * standard(x[i]); }) / count;
  if (weight_grad != nullptr) {
#pragma omp simd
    for (int64_t i = 0; i < width; ++i) weight_grad[i] += dy[i] * standard(x[i]);
  }
#pragma omp simd
  for (int64_t i = 0; i < width; ++i) dx[i] = standard.scale * (dy[i] * weight[i] - mean - standard(x[i]) * along_x);
}

void norm(NormSpec spec, In x, In weight, In bias, Out y) {
  const FloatInput input(x);
  const FloatInput weights(weight);
  const FloatInput biases(bias);
  const FloatOutput output(y);
  const int64_t width = x.shape[-1];
  parallel_for(x.numel() / width, width, [&](int64_t begin, int64_t end) {
    for (int64_t at = begin * width; at < end * width; at += width) {
      norm_row(spec, input.at(at), weights.data(), output.at(at), width);
      if (biases) add_to(output.at(at), biases.data(), width);
    }
  });
  output.store();
}

void norm_to_fp8(NormSpec spec, In x, In weight, In bias, Out y, Operand<Out> copies) {
  norm(spec, x, weight, bias, y);
  quantize(as_input(y), {}, 1, copies);
}

void norm_backward(NormSpec spec, In x, In weight, In dy, In addend, Out dx, Out sums) {
  const FloatInput input(x);
  const FloatInput weights(weight);
  const FloatInput incoming(dy);
  const FloatInput addends(addend);
  const FloatOutput outgoing(dx);
  const int64_t width = x.shape[-1];
  const std::span total(sums.data<float>(), sums ? sums.numel() : 0);
  parallel_sum(x.numel() / width, width, total, [&](int64_t begin, int64_t end, float* partial) {
    std::vector<float> scratch(addends ? width : 0);  // dx may be the addend
    for (int64_t at = begin * width; at < end * width; at += width) {
      if (std::ssize(total) > width) add_to(partial + width, incoming.at(at), width);
      float* grad = addends ? scratch.data() : outgoing.at(at);
      norm_backward_row(spec, input.at(at), weights.data(), incoming.at(at), grad, sums ? partial : nullptr, width);
      if (addends) std::transform(grad, grad + width, addends.at(at), outgoing.at(at), std::plus<>());
    }
  });
  outgoing.store();
}

}  // namespace quern::cpu
