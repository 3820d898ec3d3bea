// The loss finds its gradients during forward, while each chunk of logits exists. They wait on the tape, and backward
// adds them times the incoming gradient, so that only backward ever writes a parameter's gradient.
#include <algorithm>

#include <quern/autograd/function.h>
#include <quern/autograd/fused.h>
#include <quern/autograd/ops/checks.h>
#include <quern/autograd/products/projection.h>
#include <quern/core/kernels/elementwise.h>
#include <quern/core/kernels/softmax.h>
#include <quern/core/portable.h>
#include <quern/core/raw.h>

namespace quern {
namespace {

Tensor target_list(const char* op, const Tensor& x, const Tensor& targets) {
  require_floating(op, x);
  require_indices(op, targets);
  require(x.rank() > 0 && x.shape().without(-1) == targets.shape(),
          "{}: {} does not have a row for each of the targets {}", op, x, targets);
  return raw::reshape(raw::contiguous(targets), {targets.numel()});
}

/// `gradients` are those of the sum of `losses`; one is absent where its input wants none.
Tensor record_loss(const char* op, const Tensors& inputs, const Tensor& losses, const Tensors& gradients) {
  return record(op, inputs, sum(losses), [gradients](const Tensor& dy, Slots dx) {
    for (size_t i = 0; i < dx.size(); ++i) {
      if (!dx[i]) continue;
      const Tensor factor = raw::expand(dy, gradients[i].shape());
      dx[i]->write([&](const Tensor& out, const Tensor& addend) {
        if (addend) {
          kernels::ternary(fn::MultiplyAdd{}, gradients[i], factor, addend, out);
        } else {
          kernels::binary(fn::Multiply{}, gradients[i], factor, out);
        }
      });
    }
  });
}

/// Each chunk passes over the weight's whole gradient, so chunks are as tall as a fair amount of memory allows: 2 GiB
/// of logits on a GPU, or half of that where the microbatch is small, as it is when memory is short.
int64_t default_chunk_rows(int64_t rows, int64_t classes, Device device) {
  const int64_t on_gpu = int64_t{1} << (rows > 16384 ? 30 : 29);
  const int64_t chunks = ceil_div(rows * classes, device == Device::cuda ? on_gpu : int64_t{1} << 25);
  return round_up(ceil_div(rows, std::max<int64_t>(chunks, 1)), 256);
}

/// Fills `losses`, and gives the logits' gradient, which may take their place.
Factor score(const Precision& precision, const Tensor& logits, const Tensor& targets, const Tensor& losses, Ways ways) {
  const bool differentiates = ways.rows || ways.columns;
  kernels::cross_entropy(logits, targets, losses, differentiates && !precision.is_fp8());
  if (!precision.is_fp8()) return precision.prepare(Role::gradient, logits, ways);
  const Factor gradient = precision.room(Role::gradient, logits.shape(), ways, nullptr);
  if (differentiates) kernels::quantize_loss_gradient(logits, targets, losses, gradient);
  return gradient;
}

}  // namespace

Tensor cross_entropy(const Tensor& logits, const Tensor& targets) {
  const Tensor list = target_list("cross_entropy", logits, targets);
  const Tensor losses = Tensor::empty(list.shape(), DType::f32, logits.device());
  const Tensor gradient = raw::clone(logits);
  kernels::cross_entropy(raw::as_rows(gradient), list, losses, will_record({logits}));
  return record_loss("cross_entropy", {logits}, losses, {gradient});
}

Tensor linear_cross_entropy(const Tensor& input, const Tensor& weight, const Tensor& targets, int64_t chunk_rows) {
  constexpr const char* op = "linear_cross_entropy";
  const Tensor list = target_list(op, input, targets);
  require_floating(op, weight);
  require(weight.rank() == 2 && weight.size(1) == input.size(-1), "{}: the input {} does not fit the weight {}", op,
          input, weight);
  require(chunk_rows >= 0 && list.numel() > 0, "{}: {} rows cannot be cut into chunks of {}", op, list.numel(),
          chunk_rows);

  const Tensor x = cast(input, weight.dtype());
  const Device device = x.device();
  const Tensor all_rows = raw::contiguous(raw::as_rows(x));
  const int64_t rows = list.numel();
  const int64_t classes = weight.size(0);
  chunk_rows = std::min(rows, chunk_rows > 0 ? chunk_rows : default_chunk_rows(rows, classes, device));

  const Tensor losses = Tensor::empty({rows}, DType::f32, device);
  const Tensor dx = will_record({x}) ? raw::empty_like(x) : Tensor();
  const Tensor dweight = will_record({weight}) ? Tensor::empty(weight.shape(), DType::f32, device) : Tensor();
  const Projection head({weight}, 0, false, weight.size(1) % fp8_alignment == 0 ? Precision(weight) : Precision());
  const Precision& precision = head.precision();
  const Factor forward_factor = head.forward_factor();
  const Factor backward_factor = dx ? head.backward_factor() : Factor();
  // For a small vocabulary, the passes that apply its scales would cost more than `head_loss` saves.
  const bool fuses = !precision && x.dtype() == DType::bf16 && classes >= 8 * x.size(-1);
  // Padded rows keep the tensor cores' alignment for a vocabulary such as 50,257.
  const Tensor buffer = Tensor::empty({chunk_rows, round_up(classes, 64)}, x.dtype(), device);
  for (int64_t begin = 0; begin < rows; begin += chunk_rows) {
    const int64_t end = std::min(rows, begin + chunk_rows);
    const auto chunk = [&](const Tensor& whole) { return raw::slice(whole, 0, begin, end); };
    const auto logits = [&](int64_t width) { return raw::slice(raw::slice(buffer, 0, 0, end - begin), 1, 0, width); };
    Factor inputs = precision.prepare(Role::input, chunk(all_rows), {true, static_cast<bool>(dweight)});
    Factor gradient{.rows = logits(classes)};
    const Tensor scales = fuses ? Tensor::empty({end - begin, 1}, DType::f32, device) : Tensor();
    if (fuses) {
      kernels::head_loss(inputs.rows, forward_factor.rows, chunk(list), chunk(losses), gradient.rows,
                         raw::reshape(scales, {end - begin}));
    } else {
      multiply(inputs, forward_factor, logits(forward_factor.rows.size(0)));
      gradient = score(precision, logits(classes), chunk(list), chunk(losses),
                       {static_cast<bool>(dx), static_cast<bool>(dweight)});
    }
    const auto scale_rows = [&](const Tensor& from, const Tensor& to) {
      kernels::binary(fn::Multiply{}, from, raw::expand(scales, from.shape()), to);
      return to;
    };
    if (dx) multiply(gradient, backward_factor, chunk(raw::as_rows(dx)));
    if (dx && fuses) scale_rows(chunk(raw::as_rows(dx)), chunk(raw::as_rows(dx)));
    if (dweight && fuses) inputs.rows = scale_rows(inputs.rows, raw::empty_like(inputs.rows));
    if (dweight) multiply(transposed(gradient), transposed(inputs), dweight, begin > 0 ? dweight : Tensor());
  }
  return record_loss(op, {x, weight}, losses, {dx, dweight});
}

}  // namespace quern
