#include <algorithm>

#include <quern/autograd/fused.h>
#include <quern/autograd/ops/checks.h>
#include <quern/autograd/products/projection.h>
#include <quern/core/raw.h>

namespace quern {
namespace {

struct LinearBackward {
  Projection projection;
  Saved x_t;
  Tensor x_scale;
  std::vector<int64_t> widths;

  /// The slots are x's, the residual's, the weights' and the biases'.
  void operator()(const Tensor& gradient, Slots slots) const {
    const Slots weight_slots = slots.subspan(2, widths.size());
    const Tensor rows = raw::as_rows(gradient);
    const Factor dy =
        projection.precision().prepare(Role::gradient, rows, {slots[0] != nullptr, any_wanted(weight_slots)});
    if (slots[1]) slots[1]->add(gradient);
    if (slots[0]) {
      slots[0]->write(rows.dtype(), [&](const Tensor& out, const Tensor& addend) {
        multiply(dy, projection.backward_factor(), raw::as_rows(out), addend ? raw::as_rows(addend) : Tensor());
      });
    }
    projection.write_gradients(weight_slots, dy, transposed({.rows = *x_t, .scale = x_scale}));
    write_bias_gradients(slots.subspan(2 + widths.size()), widths, rows);
  }
};

}  // namespace

Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias, const LinearOptions& options) {
  return joint_linear(x, {weight}, bias ? Tensors{bias} : Tensors{}, options);
}

Tensor joint_linear(const Tensor& x, const Tensors& weights, const Tensors& biases, const LinearOptions& options) {
  require_floating("linear", x);
  require_same_device("linear", x, {options.residual});
  const std::vector<int64_t> widths = check_projection("linear", x, weights, biases, options.transposed);
  const bool suits_fp8 = x.numel() > 0 && x.size(-1) % fp8_alignment == 0 &&
                         std::ranges::all_of(widths, [](int64_t width) { return width % fp8_alignment == 0; });
  const Projection projection(weights, 0, options.transposed, suits_fp8 ? Precision(weights.front()) : Precision());
  const DType dtype = weights.front().dtype();
  const Shape shape = x.shape().with(-1, projection.out());
  const Tensor& residual = options.residual;
  if (residual && (residual.shape() != shape || residual.dtype() != dtype)) {
    return joint_linear(x, weights, biases, {.transposed = options.transposed}) + residual;
  }

  Tensors inputs{cast(x, dtype), residual};
  const bool trains = will_record(weights);
  const Factor rows = projection.precision().prepare(Role::input, raw::as_rows(inputs[0]), {true, trains});
  const Tensor y = Tensor::empty(shape, dtype, x.device());
  multiply(rows, projection.forward_factor(), raw::as_rows(y), residual ? raw::dense_rows(residual) : Tensor(),
           joined_bias(biases, dtype));

  inputs.append_range(weights);
  inputs.append_range(biases);
  return record("linear", inputs, y,
                LinearBackward{projection, trains ? Saved(transposed(rows).rows) : Saved(), rows.scale, widths});
}

}  // namespace quern
