#include <algorithm>

#include <quern/autograd/function.h>
#include <quern/autograd/fused.h>
#include <quern/autograd/ops/checks.h>
#include <quern/autograd/ops/gemm.h>
#include <quern/autograd/pass.h>
#include <quern/core/kernels/reduce.h>
#include <quern/core/raw.h>

namespace quern {
namespace {

/// Calls `visit(weight, columns)` for each [out, in] weight, or once if they can be joined. `columns` slices its part
/// out of anything as wide as the result.
void for_each_product(const Tensors& weights, const auto& visit) {
  const Tensor joined = raw::join(weights);
  int64_t begin = 0;
  for (const Tensor& weight : joined ? Tensors{joined} : weights) {
    const int64_t end = begin + weight.size(0);
    visit(weight, [&](const Tensor& x) { return x ? raw::slice(x, -1, begin, end) : Tensor(); });
    begin = end;
  }
}

/// Gives each slot its columns of `dy`, or all of them at once if the slots' buffers can be joined.
void write_each(Slots slots, const Tensors& weights, const Tensor& dy, const auto& write) {
  const auto writer = [&](const Tensor& columns) {
    return [&write, columns](const Tensor& out, const Tensor& addend) { write(columns, out, addend); };
  };
  if (slots.empty() || GradientSlot::write_together(slots, writer(dy))) return;
  int64_t begin = 0;
  for (size_t i = 0; i < slots.size(); begin += weights[i++].size(0)) {
    if (slots[i]) slots[i]->write(writer(raw::slice(dy, 1, begin, begin + weights[i].size(0))));
  }
}

struct LinearBackward {
  Saved x;
  std::vector<Saved> saved_weights;
  bool transposed;

  /// The slots are x's, the residual's, the weights' and the biases'.
  void operator()(const Tensor& gradient, Slots slots) const {
    const Tensor dy = raw::as_rows(gradient);
    Tensors weights;
    for (const Saved& weight : saved_weights) weights.push_back(*weight);

    if (slots[1]) slots[1]->add(gradient);
    if (slots[0]) {
      slots[0]->write([&](const Tensor& out, const Tensor& addend) {
        Tensor sum = addend ? raw::as_rows(addend) : Tensor();
        for_each_product(weights, [&](const Tensor& weight, const auto& columns) {
          gemm(columns(dy), weight, raw::as_rows(out), sum);
          sum = raw::as_rows(out);
        });
      });
    }
    write_each(slots.subspan(2, weights.size()), weights, dy,
               [&](const Tensor& d, const Tensor& out, const Tensor& addend) {
                 gemm(raw::transpose(transposed ? *x : d), transposed ? d : *x, out, addend);
               });
    write_each(slots.subspan(2 + weights.size()), weights, dy,
               [](const Tensor& d, const Tensor& out, const Tensor& addend) {
                 if (addend && addend.storage() != out.storage()) raw::copy(addend, out);
                 if (d.numel() > 0) {
                   kernels::sum(raw::reshape(raw::contiguous(d), d.shape().inserted(0, 1)), raw::as_rows(out),
                                static_cast<bool>(addend));
                 } else if (!addend) {
                   raw::fill(out, 0);
                 }
               });
  }
};

Tensor joined_bias(const Tensors& biases, DType dtype) {
  if (biases.empty()) return {};
  const NoGrad no_grad;
  const Tensor joined = raw::join(biases);
  return raw::cast(joined ? joined : concat(biases), dtype);
}

}  // namespace

Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias, const LinearOptions& options) {
  return joint_linear(x, {weight}, bias ? Tensors{bias} : Tensors{}, options);
}

Tensor joint_linear(const Tensor& x, const Tensors& weights, const Tensors& biases, const LinearOptions& options) {
  require_floating("linear", x);
  require(!weights.empty() && (biases.empty() || biases.size() == weights.size()), "linear: {} weights and {} biases",
          weights.size(), biases.size());
  const DType dtype = weights.front().dtype();
  Tensors matrices;
  int64_t width = 0;
  for (const Tensor& weight : weights) {
    require_floating("linear", weight);
    require(weight.rank() == 2 && weight.dtype() == dtype && x.rank() > 0 &&
                weight.size(options.transposed ? 0 : 1) == x.size(-1),
            "linear: the input {} does not fit the weight {}", x, weight);
    const Tensor matrix = options.transposed ? raw::transpose(weight) : detach(weight);
    if (!biases.empty()) {
      const Tensor& bias = biases[matrices.size()];
      require(bias.shape() == Shape{matrix.size(0)}, "linear: the bias {} does not fit the weight {}", bias, weight);
    }
    width += matrices.emplace_back(matrix).size(0);
  }
  const Shape shape = x.shape().with(-1, width);
  const Tensor& residual = options.residual;
  if (residual && (residual.shape() != shape || residual.dtype() != dtype)) {
    return joint_linear(x, weights, biases, {.transposed = options.transposed}) + residual;
  }

  Tensors inputs{cast(x, dtype), residual};
  const Tensor rows = raw::as_rows(inputs[0]);
  const Tensor addend = residual ? raw::as_rows(residual) : Tensor();
  const Tensor bias = joined_bias(biases, dtype);
  const Tensor y = Tensor::empty(shape, dtype, x.device());
  for_each_product(matrices, [&](const Tensor& weight, const auto& columns) {
    gemm(rows, raw::transpose(weight), columns(raw::as_rows(y)), columns(addend), columns(bias));
  });

  inputs.insert(inputs.end(), weights.begin(), weights.end());
  inputs.insert(inputs.end(), biases.begin(), biases.end());
  const Saved saved_rows = std::ranges::any_of(weights, wants_gradient) ? Saved(rows) : Saved();
  return record("linear", inputs, y,
                LinearBackward{saved_rows, std::vector<Saved>(matrices.begin(), matrices.end()), options.transposed});
}

}  // namespace quern
