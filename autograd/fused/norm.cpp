#include <algorithm>

#include <quern/autograd/function.h>
#include <quern/autograd/fused.h>
#include <quern/autograd/ops/checks.h>
#include <quern/autograd/products/precision.h>
#include <quern/core/kernels/norm.h>
#include <quern/core/raw.h>

namespace quern {
namespace {

void run_forward(NormSpec spec, const Tensor& x, const Tensor& weight, const Tensor& bias, const Tensor& y,
                 const Tensor& next) {
  const Precision precision = next ? Precision(next) : Precision();
  if (!precision.is_fp8() || (x.size(1) | x.offset()) % fp8_alignment != 0)
    return kernels::norm(spec, x, weight, bias, y);
  const Factor copies = precision.room(Role::input, y.shape(), {true, will_record({next})}, nullptr);
  kernels::norm_to_fp8(spec, x, weight, bias, y, copies);
  precision.offer(y, copies);
}

Tensor normalize(const char* op, NormSpec spec, const Tensor& input, const Tensor& weight, const Tensor& bias,
                 const Tensor& next) {
  require_floating(op, input);
  require_floating(op, weight);
  require_same_device(op, input, {weight, bias});
  require(input.rank() > 0 && weight.shape() == Shape{input.size(-1)}, "{}: the input {} does not fit the weight {}",
          op, input, weight);
  require(!bias || (bias.shape() == weight.shape() && bias.dtype() == weight.dtype()),
          "{}: the bias {} does not match the weight {}", op, bias, weight);
  require(spec.eps >= 0, "{}: eps cannot be {}", op, spec.eps);
  require(weight.numel() <= NormSpec::max_width, "{}: {} is wider than {}", op, input, NormSpec::max_width);

  const Tensor x = cast(input, weight.dtype());
  const Tensor rows = raw::dense_rows(x);
  const Tensor scale = raw::contiguous(weight);
  const Tensor y = raw::empty_like(x);
  run_forward(spec, rows, scale, bias ? raw::contiguous(bias) : Tensor(), raw::as_rows(y), next);

  return record(op, {x, weight, bias}, y, [spec, x = Saved(rows), weight = Saved(scale)](const Tensor& dy, Slots dx) {
    const auto differentiate = [&](const Tensor& sums) {
      const auto run = [&](const Tensor& out, const Tensor& addend) {
        kernels::norm_backward(spec, *x, *weight, raw::dense_rows(dy), addend ? raw::as_rows(addend) : Tensor(),
                               raw::as_rows(out), sums);
      };
      dx[0] ? dx[0]->write(dy.dtype(), run) : run(raw::empty_like(dy), {});
      return sums;
    };
    const Shape shape{dx[2] ? 2 : 1, dy.size(-1)};
    const auto room = [&] { return Tensor::empty(shape, DType::f32, dy.device()); };
    const auto write_sums = [&](const Tensor& out, const Tensor& addend) {
      if (addend) {
        raw::add_to(out, raw::reshape(differentiate(room()), out.shape()));
      } else {
        differentiate(raw::reshape(out, shape));
      }
    };
    const auto join = [](std::span<const Tensor> buffers) {
      return buffers.front().dtype() == DType::f32 ? raw::join(buffers) : Tensor();
    };
    const bool apart = std::count(dx.begin(), dx.end(), dx.front()) == 1 || !dx[0];  // x may be the weight itself
    if (apart && GradientSlot::write_together(dx.subspan(1, shape[0]), write_sums, join)) return;
    const Tensor sums = differentiate(dx[1] || dx[2] ? room() : Tensor());
    for (const int i : {0, 1}) {
      if (dx[i + 1]) dx[i + 1]->add(squeeze(raw::slice(sums, 0, i, i + 1), 0));
    }
  });
}

}  // namespace

Tensor rms_norm(const Tensor& x, const Tensor& weight, double eps, const Tensor& next) {
  return normalize("rms_norm", {.eps = static_cast<float>(eps)}, x, weight, {}, next);
}

Tensor layer_norm(const Tensor& x, const Tensor& weight, const Tensor& bias, double eps, const Tensor& next) {
  return normalize("layer_norm", {.eps = static_cast<float>(eps), .center = true}, x, weight, bias, next);
}

}  // namespace quern
