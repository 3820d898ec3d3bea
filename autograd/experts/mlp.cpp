// The routing weight scales the down projection's input and not its output, so its gradient is a dot product of narrow
// rows. Backward then needs only x and the first product: it spreads x and finds the activation again.
#include <algorithm>

#include <quern/autograd/experts.h>
#include <quern/autograd/experts/grouping.h>
#include <quern/autograd/function.h>
#include <quern/autograd/ops/checks.h>
#include <quern/core/kernels/grouped_matmul.h>
#include <quern/core/kernels/routed_rows.h>
#include <quern/core/raw.h>

namespace quern {
namespace {

// A projection's matrices are listed expert by expert: each one's gate and up, or its down.

/// [experts, out, in] over the matrices' own memory, or absent. It pins that memory, so it must not outlive the op.
Tensor stack_in_place(std::span<const Tensor> matrices, int64_t experts) {
  const size_t each = matrices.size() / experts;
  Tensors joined;
  for (size_t i = 0; i < matrices.size(); i += each) joined.push_back(raw::join(matrices.subspan(i, each)));
  return raw::join_spaced(joined);
}

/// The part of [experts, out, in] that stands for matrix `index` of `count`.
Tensor part_of(const Tensor& stack, int64_t index, int64_t count) {
  return raw::as_rows(raw::slice(raw::reshape(stack, {count, -1, stack.size(2)}), 0, index, index + 1));
}

Tensor stacked(const Tensors& matrices, int64_t experts) {
  if (Tensor view = stack_in_place(matrices, experts)) return view;
  const Tensor& first = matrices.front();
  const int64_t count = std::ssize(matrices);
  Tensor stack =
      Tensor::empty({experts, count / experts * first.size(0), first.size(1)}, first.dtype(), first.device());
  for (int64_t i = 0; i < count; ++i) raw::copy(matrices[i], part_of(stack, i, count));
  return stack;
}

Tensor stacked(const std::vector<Saved>& saved, int64_t experts) {
  Tensors matrices;
  for (const Saved& matrix : saved) matrices.push_back(*matrix);
  return stacked(matrices, experts);
}

Tensor times(const Tensor& rows, const Tensor& stack, const Grouping& grouping) {
  Tensor y = Tensor::empty({rows.size(0), stack.size(2)}, rows.dtype(), rows.device());
  kernels::grouped_matmul(rows, stack, grouping.starts, y);
  return y;
}

bool any_wanted(Slots slots) {
  return std::ranges::any_of(slots, [](const GradientSlot* slot) { return slot != nullptr; });
}

/// Gives a projection's matrices their gradients, from its input rows and the gradient of its output rows.
void write_gradients(Slots slots, const Tensor& x, const Tensor& dy, const Grouping& grouping) {
  const int64_t experts = grouping.counts.numel();
  const auto write = [&](const Tensor& out, const Tensor& addend) {
    kernels::grouped_outer_product(dy, x, grouping.starts, static_cast<bool>(addend), out);
  };
  const auto join = [&](std::span<const Tensor> buffers) {
    return buffers.front().dtype() == DType::f32 ? stack_in_place(buffers, experts) : Tensor();
  };
  if (GradientSlot::write_together(slots, write, join)) return;
  const Tensor stack = Tensor::empty({experts, dy.size(1), x.size(1)}, DType::f32, x.device());
  write(stack, {});
  for (int64_t i = 0; i < std::ssize(slots); ++i) {
    if (slots[i]) slots[i]->add(part_of(stack, i, std::ssize(slots)));
  }
}

struct ExpertBackward {
  Grouping grouping;
  Saved x;
  Saved weights;
  Saved saved_hidden;
  std::vector<Saved> gate_up;
  std::vector<Saved> down;

  /// The slots are x's, the weights', the gates' and ups', and the downs'.
  void operator()(const Tensor& gradient, Slots slots) const {
    const Tensor hidden = *saved_hidden;
    through_down(gradient, hidden, slots[1], slots.last(down.size()));
    const Tensor& dhidden = hidden;

    if (const Slots first = slots.subspan(2, gate_up.size()); any_wanted(first)) {
      write_gradients(first, grouping.spread(*x), dhidden, grouping);
    }
    if (slots[0]) {
      const Tensor drows = times(dhidden, stacked(gate_up, std::ssize(down)), grouping);
      slots[0]->write(drows.dtype(),
                      [&](const Tensor& out, const Tensor& addend) { grouping.collect(drows, out, addend); });
    }
  }

  /// Replaces `hidden` with its gradient.
  void through_down(const Tensor& gradient, const Tensor& hidden, GradientSlot* weights_slot, Slots down_slots) const {
    const Tensor dy = grouping.spread(raw::cast(gradient, hidden.dtype()));
    const Tensor dactivation = times(dy, stacked(down, std::ssize(down)), grouping);
    const Tensor dweights = weights_slot ? Tensor::zeros((*weights).shape(), DType::f32, dy.device()) : Tensor();
    kernels::weighted_swiglu_backward(hidden, *weights, grouping.sources, dactivation, dweights);
    const Tensor& activation = dactivation;

    if (weights_slot) weights_slot->add(dweights);
    if (any_wanted(down_slots)) write_gradients(down_slots, activation, dy, grouping);
  }
};

void check_experts(const ExpertWeights& experts, const Tensor& x) {
  const auto& [gate, up, down] = experts;
  require(!gate.empty() && up.size() == gate.size() && down.size() == gate.size(),
          "expert_mlp: there are {} gates, {} ups and {} downs", gate.size(), up.size(), down.size());
  const Tensor& first = gate.front();
  require_floating("expert_mlp", first);
  require(first.rank() == 2 && first.numel() > 0 && first.size(1) == x.size(1),
          "expert_mlp: the input {} does not fit the gate {}", x, first);
  const auto fits = [&](const Tensor& matrix, const Shape& shape) {
    return matrix && matrix.dtype() == first.dtype() && matrix.shape() == shape;
  };
  for (size_t e = 0; e < gate.size(); ++e) {
    require(fits(gate[e], first.shape()) && fits(up[e], first.shape()) && fits(down[e], {first.size(1), first.size(0)}),
            "expert_mlp: expert {} has gate {}, up {} and down {}, but the first gate is {}", e, gate[e], up[e],
            down[e], first);
  }
}

}  // namespace

Tensor expert_mlp(const Tensor& x, const Tensor& chosen, const Tensor& weights, const ExpertWeights& experts,
                  int64_t max_rows) {
  require_floating("expert_mlp", x);
  require_choices("expert_mlp", chosen);
  require_floating("expert_mlp", weights);
  require(x.rank() == 2 && x.size(0) == chosen.size(0) && weights.shape() == chosen.shape(),
          "expert_mlp: the input {}, choices {} and weights {} do not fit each other", x, chosen, weights);
  require(max_rows >= 0, "expert_mlp: max_rows is {}", max_rows);
  check_experts(experts, x);

  const int64_t count = std::ssize(experts.gate);
  const DType dtype = experts.gate.front().dtype();
  Tensors gate_up;
  for (int64_t e = 0; e < count; ++e) gate_up.insert(gate_up.end(), {experts.gate[e], experts.up[e]});
  Tensors inputs{cast(x, dtype), cast(weights, DType::f32)};
  const Tensor scales = raw::contiguous(inputs[1]);

  const int64_t rows = max_rows > 0 ? std::min(max_rows, chosen.numel()) : chosen.numel();
  const Grouping grouping = Grouping::sort("expert_mlp", chosen, count, rows);
  const Tensor hidden = times(grouping.spread(inputs[0]), raw::transpose(stacked(gate_up, count)), grouping);
  const Tensor activation = Tensor::empty({rows, hidden.size(1) / 2}, dtype, x.device());
  kernels::weighted_swiglu(hidden, scales, grouping.sources, activation);
  const Tensor y = Tensor::empty(x.shape(), dtype, x.device());
  grouping.collect(times(activation, raw::transpose(stacked(experts.down, count)), grouping), y);

  inputs.insert(inputs.end(), gate_up.begin(), gate_up.end());
  inputs.insert(inputs.end(), experts.down.begin(), experts.down.end());
  const Saved saved_x = std::ranges::any_of(gate_up, wants_gradient) ? Saved(inputs[0]) : Saved();
  return record("expert_mlp", inputs, y,
                ExpertBackward{grouping, saved_x, Saved(scales), Saved(hidden),
                               std::vector<Saved>(gate_up.begin(), gate_up.end()),
                               std::vector<Saved>(experts.down.begin(), experts.down.end())});
}

}  // namespace quern
