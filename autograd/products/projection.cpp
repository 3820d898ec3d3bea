#include <algorithm>

#include <quern/autograd/ops.h>
#include <quern/autograd/ops/checks.h>
#include <quern/autograd/pass.h>
#include <quern/autograd/products/projection.h>
#include <quern/core/graph.h>
#include <quern/core/kernels/products.h>
#include <quern/core/kernels/reduce.h>
#include <quern/core/raw.h>
#include <quern/core/storage.h>

namespace quern {
namespace {

/// [groups, out, in] over the matrices' own memory, or absent.
Tensor stack_in_place(std::span<const Tensor> matrices, int64_t groups) {
  const size_t each = matrices.size() / groups;
  Tensors joined;
  for (size_t i = 0; i < matrices.size(); i += each) joined.push_back(raw::join(matrices.subspan(i, each)));
  return raw::join_spaced(joined);
}

}  // namespace

Projection::Projection(const Tensors& weights, int64_t groups, bool stored_transposed, Precision precision)
    : weights_(weights.begin(), weights.end()),
      groups_(groups),
      stored_transposed_(stored_transposed),
      precision_(std::move(precision)) {
  for (const Tensor& weight : weights) out_ += weight.size(stored_transposed ? 1 : 0);
  out_ /= std::max<int64_t>(groups, 1);
}

Tensor Projection::joined() const {
  Tensors matrices;
  for (const Saved& weight : weights_) matrices.push_back(*weight);
  const NoGrad no_grad;
  if (stored_transposed_) return raw::transpose(raw::contiguous(count() == 1 ? matrices.front() : concat(matrices, 1)));
  if (Tensor view = groups_ > 0 ? stack_in_place(matrices, groups_) : raw::join(matrices)) {
    return view.strides()[-1] == 1 ? view : raw::contiguous(view);
  }
  const Tensor copy = concat(matrices);
  return groups_ > 0 ? raw::reshape(copy, {groups_, out_, -1}) : copy;
}

Factor Projection::factor(Ways ways) const {
  Fp8Weight* weight = precision_.weight();
  if (!precision_.is_fp8() || !weight->kept) return precision_.prepare(Role::weight, joined(), ways);

  // The count stands for which weights these are, beside the first.
  std::array<int64_t, 3> now{0, count(), Graph::epoch()};
  for (const Saved& each : weights_) now[0] += (*each).storage()->version();
  if (weight->copied_at != now) {
    weight->copies = {};
    weight->copies = precision_.prepare(Role::weight, joined(), {true, true});
    weight->copied_at = now;
  }
  return weight->copies;
}

void Projection::write_gradients(Slots slots, const Factor& dy, const Factor& x, const Tensor& starts) const {
  if (!any_wanted(slots)) return;
  const Factor dy_t = transposed(dy);
  const Factor x_t = transposed(x);
  if (groups_ > 0) return write_group_gradients(slots, dy_t, x_t, starts);

  const auto writer = [&](int64_t begin, int64_t end) {
    return [&, part = Factor{.rows = raw::slice(dy_t.rows, 0, begin, end), .scale = dy_t.scale}](const Tensor& out,
                                                                                                 const Tensor& addend) {
      multiply(stored_transposed_ ? x_t : part, stored_transposed_ ? part : x_t, out, addend);
    };
  };
  if (!stored_transposed_ && GradientSlot::write_together(slots, writer(0, out_))) return;
  for (int64_t i = 0, begin = 0; i < count(); ++i) {
    const int64_t end = begin + (*weights_[i]).size(stored_transposed_ ? 1 : 0);
    if (slots[i]) slots[i]->write(writer(begin, end));
    begin = end;
  }
}

void Projection::write_group_gradients(Slots slots, const Factor& dy_t, const Factor& x_t, const Tensor& starts) const {
  const auto write = [&](const Tensor& out, const Tensor& addend) {
    kernels::product_by_group({dy_t.rows, x_t.rows, dy_t.scale, x_t.scale, starts}, static_cast<bool>(addend), out);
  };
  const auto join = [&](std::span<const Tensor> buffers) {
    return buffers.front().dtype() == DType::f32 ? stack_in_place(buffers, groups_) : Tensor();
  };
  if (GradientSlot::write_together(slots, write, join)) return;
  const Tensor stack = Tensor::empty({groups_, out_, x_t.rows.size(0)}, DType::f32, starts.device());
  write(stack, {});
  const Tensor parts = raw::reshape(stack, {count(), -1, stack.size(2)});
  for (int64_t i = 0; i < count(); ++i) {
    if (slots[i]) slots[i]->add(raw::as_rows(raw::slice(parts, 0, i, i + 1)));
  }
}

std::vector<int64_t> check_projection(const char* op, const Tensor& x, const Tensors& weights, const Tensors& biases,
                                      bool stored_transposed) {
  require(!weights.empty() && (biases.empty() || biases.size() == weights.size()), "{}: {} weights and {} biases", op,
          weights.size(), biases.size());
  require_same_device(op, x, weights);
  require_same_device(op, x, biases);
  std::vector<int64_t> widths;
  for (const Tensor& weight : weights) {
    require_floating(op, weight);
    require(weight.rank() == 2 && weight.dtype() == weights.front().dtype() && x.rank() > 0 &&
                weight.size(stored_transposed ? 0 : 1) == x.size(-1),
            "{}: the input {} does not fit the weight {}", op, x, weight);
    const int64_t width = weight.size(stored_transposed ? 1 : 0);
    if (!biases.empty()) {
      const Tensor& bias = biases[widths.size()];
      require_floating(op, bias);
      require(bias.shape() == Shape{width}, "{}: the bias {} does not fit the weight {}", op, bias, weight);
    }
    widths.push_back(width);
  }
  return widths;
}

bool any_wanted(Slots slots) {
  return std::ranges::any_of(slots, [](const GradientSlot* slot) { return slot != nullptr; });
}

Tensor joined_bias(const Tensors& biases, DType dtype) {
  if (biases.empty()) return {};
  const NoGrad no_grad;
  const Tensor joined = raw::join(biases);
  const Tensor bias = raw::contiguous(raw::cast(joined ? joined : concat(biases), dtype));
  return bias.offset() % 8 == 0 ? bias : raw::clone(bias);  // a product's ending wants 16-byte alignment
}

void write_bias_gradients(Slots slots, const std::vector<int64_t>& widths, const Tensor& dy) {
  const auto writer = [](const Tensor& columns) {
    return [columns](const Tensor& out, const Tensor& addend) {
      if (addend && addend.storage() != out.storage()) raw::copy(addend, out);
      if (columns.numel() > 0) {
        kernels::sum(raw::reshape(raw::contiguous(columns), columns.shape().inserted(0, 1)), raw::as_rows(out),
                     static_cast<bool>(addend));
      } else if (!addend) {
        raw::fill(out, 0);
      }
    };
  };
  if (slots.empty() || GradientSlot::write_together(slots, writer(dy))) return;
  int64_t begin = 0;
  for (size_t i = 0; i < slots.size(); begin += widths[i++]) {
    if (slots[i]) slots[i]->write(writer(raw::slice(dy, 1, begin, begin + widths[i])));
  }
}

}  // namespace quern
