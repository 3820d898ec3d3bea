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
  require_same_device(op, x, {targets});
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

/// Some rows of the loss. Each gradient is absent unless it is wanted.
struct Chunk {
  Tensor x;
  Tensor targets;
  Tensor buffer;  ///< for the logits, with padded rows
  Tensor losses;
  Tensor dx;
  Tensor dweight;
  bool adds = false;  ///< to `dweight`
};

class Head {
 public:
  Head(const Tensor& weight, bool passes_back) : classes_(weight.size(0)) {
    const bool suits_fp8 = weight.size(1) % fp8_alignment == 0;
    const Projection projection({weight}, 0, false, suits_fp8 ? Precision(weight) : Precision());
    precision_ = projection.precision();
    forward_ = projection.forward_factor();
    if (passes_back) backward_ = projection.backward_factor();
    // For a small vocabulary, the passes that apply its scales would cost more than `head_loss` saves.
    fuses_ = !precision_ && weight.dtype() == DType::bf16 && classes_ >= 8 * weight.size(1);
  }

  void score(const Chunk& chunk) const { fuses_ ? score_in_product(chunk) : score_after_product(chunk); }

 private:
  void score_in_product(const Chunk& chunk) const {
    const Tensor gradient = raw::slice(chunk.buffer, 1, 0, classes_);
    const Tensor scales = raw::empty_like(chunk.losses);
    kernels::head_loss(chunk.x, forward_.rows, chunk.targets, chunk.losses, gradient, scales);
    const auto scale_rows = [&](const Tensor& from, const Tensor& to) {
      kernels::binary(fn::Multiply{}, from, raw::expand(raw::reshape(scales, {-1, 1}), from.shape()), to);
      return to;
    };
    if (chunk.dx) {
      multiply({gradient}, backward_, chunk.dx);
      scale_rows(chunk.dx, chunk.dx);
    }
    if (chunk.dweight) write_dweight(chunk, {gradient}, {scale_rows(chunk.x, raw::empty_like(chunk.x))});
  }

  void score_after_product(const Chunk& chunk) const {
    const Ways ways{static_cast<bool>(chunk.dx), static_cast<bool>(chunk.dweight)};
    const Factor x = precision_.prepare(Role::input, chunk.x, {true, ways.columns});
    multiply(x, forward_, raw::slice(chunk.buffer, 1, 0, forward_.rows.size(0)));
    const Factor gradient = differentiate(chunk, ways);
    if (chunk.dx) multiply(gradient, backward_, chunk.dx);
    if (chunk.dweight) write_dweight(chunk, gradient, x);
  }

  /// Fills the losses, and gives the logits' gradient, which may take their place.
  Factor differentiate(const Chunk& chunk, Ways ways) const {
    const Tensor logits = raw::slice(chunk.buffer, 1, 0, classes_);
    const bool wanted = ways.rows || ways.columns;
    kernels::cross_entropy(logits, chunk.targets, chunk.losses, wanted && !precision_.is_fp8());
    if (!precision_.is_fp8()) return precision_.prepare(Role::gradient, logits, ways);
    const Factor gradient = precision_.room(Role::gradient, logits.shape(), ways, nullptr);
    if (wanted) kernels::quantize_loss_gradient(logits, chunk.targets, chunk.losses, gradient);
    return gradient;
  }

  static void write_dweight(const Chunk& chunk, const Factor& gradient, const Factor& x) {
    multiply(transposed(gradient), transposed(x), chunk.dweight, chunk.adds ? chunk.dweight : Tensor());
  }

  int64_t classes_;
  Precision precision_;
  Factor forward_;
  Factor backward_;
  bool fuses_ = false;
};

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
  require_same_device(op, input, {weight});
  require(weight.rank() == 2 && weight.size(1) == input.size(-1), "{}: the input {} does not fit the weight {}", op,
          input, weight);
  require(chunk_rows >= 0 && list.numel() > 0, "{}: {} rows cannot be cut into chunks of {}", op, list.numel(),
          chunk_rows);

  const Tensor x = cast(input, weight.dtype());
  const Device device = x.device();
  const Tensor all_rows = raw::dense_rows(x);
  const int64_t rows = list.numel();
  const int64_t classes = weight.size(0);
  chunk_rows = std::min(rows, chunk_rows > 0 ? chunk_rows : default_chunk_rows(rows, classes, device));

  const Tensor losses = Tensor::empty({rows}, DType::f32, device);
  const Tensor dx = will_record({x}) ? raw::empty_like(x) : Tensor();
  const Tensor dweight = will_record({weight}) ? Tensor::empty(weight.shape(), DType::f32, device) : Tensor();
  const Head head(weight, static_cast<bool>(dx));
  // Padded rows keep the tensor cores' alignment for a vocabulary such as 50,257.
  const Tensor buffer = Tensor::empty({chunk_rows, round_up(classes, 64)}, x.dtype(), device);
  for (int64_t begin = 0; begin < rows; begin += chunk_rows) {
    const int64_t end = std::min(rows, begin + chunk_rows);
    const auto part = [&](const Tensor& whole) { return raw::slice(whole, 0, begin, end); };
    head.score({.x = part(all_rows),
                .targets = part(list),
                .buffer = raw::slice(buffer, 0, 0, end - begin),
                .losses = part(losses),
                .dx = dx ? part(raw::as_rows(dx)) : Tensor(),
                .dweight = dweight,
                .adds = begin > 0});
  }
  return record_loss(op, {x, weight}, losses, {dx, dweight});
}

}  // namespace quern
