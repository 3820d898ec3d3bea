#include <algorithm>

#include <quern/autograd/pass.h>
#include <quern/autograd/products/feed_forward.h>
#include <quern/autograd/products/projection.h>
#include <quern/core/raw.h>

namespace quern {
namespace {

enum Slot : uint8_t { x_slot, residual_slot, routing_slot, up_bias_slot, down_bias_slot, first_weight_slot };

Tensor as_rows_if_any(const Tensor& x) { return x ? raw::dense_rows(x) : Tensor(); }

class Products {
 public:
  Products(const FeedForward& layer, bool fp8)
      : unit_(layer.unit),
        grouping_(layer.grouping),
        starts_(grouping_ ? grouping_->starts : Tensor()),
        up_(layer.up, groups(), layer.stored_transposed, fp8 ? Precision(layer.up.front()) : Precision()),
        down_(layer.down, groups(), layer.stored_transposed, fp8 ? Precision(layer.down.front()) : Precision()),
        dtype_(layer.x.dtype()),
        device_(layer.x.device()),
        rows_(grouping_ ? grouping_->sources.numel() : layer.x.numel() / layer.x.size(-1)) {}

  Tensor forward(const FeedForward& layer) {
    const bool repeats = current_pass().economy.recompute_hidden;
    const bool keeps_copy = will_record(layer.up) && up_.precision().is_fp8() && !repeats;
    const Tensor tokens = raw::dense_rows(layer.x);
    if (grouping_) row_weights_ = grouping_->spread_pairs(layer.routing_weights);
    if (layer.up_bias) up_bias_ = Saved(layer.up_bias);

    Factor x = prepare(up_, Role::input, tokens, {true, keeps_copy});
    const auto [hidden, value] = activate(x);
    x.rows = {};
    if (keeps_copy) x_copy_ = x;
    if (repeats || (will_record(layer.up) && !keeps_copy)) x_ = Saved(tokens);
    if (!repeats) hidden_ = Saved(hidden);

    const Tensor y = raw::empty_like(layer.x);
    const Tensor bias = layer.down_bias ? joined_bias({layer.down_bias}, dtype_) : Tensor();
    project(value, down_.forward_factor(), raw::as_rows(y), as_rows_if_any(layer.residual), bias);
    return y;
  }

  void operator()(const Tensor& gradient, Slots slots) {
    const Slots up_slots = slots.subspan(first_weight_slot, up_.count());
    if (slots[residual_slot]) slots[residual_slot]->add(gradient);
    const Tensor dy = raw::dense_rows(gradient);
    if (slots[down_bias_slot]) write_bias_gradients(slots.subspan(down_bias_slot, 1), {dy.size(1)}, dy);

    Factor x = *hidden_ ? std::exchange(x_copy_, {}) : prepare(up_, Role::input, *x_, {true, any_wanted(up_slots)});
    const Tensor hidden = *hidden_ ? *std::exchange(hidden_, {}) : activate(x).first;
    const Factor dhidden = through_down(dy, hidden, slots);

    const auto is_parameter = [](const GradientSlot* slot) { return slot == nullptr || slot->is_leaf(); };
    if (auto& postponed = current_pass().postponed;
        postponed && slots[x_slot] && std::ranges::all_of(up_slots, is_parameter)) {
      postponed->emplace_back([*this, kept = std::vector(up_slots.begin(), up_slots.end()), dhidden, x] {
        write_up_gradients(Slots(kept), dhidden, x);
      });
    } else {
      write_up_gradients(up_slots, dhidden, x);
    }
    x = {};
    // Last, or the all-to-all that waits for it would start beside a product that has left it no multiprocessors.
    if (!slots[x_slot]) return;
    slots[x_slot]->write(dtype_, [&](const Tensor& out, const Tensor& addend) {
      project(dhidden, up_.backward_factor(), raw::as_rows(out), as_rows_if_any(addend));
    });
  }

 private:
  int64_t groups() const { return grouping_ ? grouping_->counts.numel() : 0; }
  int64_t width() const { return up_.out() / parts_of(unit_); }
  Tensor matrix(int64_t columns) const { return Tensor::empty({rows_, columns}, dtype_, device_); }
  Factors<Tensor> factors(const Factor& a, const Factor& b) const {
    return {a.rows, b.rows, a.scale, b.scale, starts_};
  }
  Factor room_for_value(Ways ways) const {
    return down_.precision().room(Role::input, {rows_, width()}, ways, [&] { return matrix(width()); });
  }

  /// From a row for each token to the rows that are multiplied.
  Factor prepare(const Projection& projection, Role role, const Tensor& tokens, Ways ways) const {
    const Precision& precision = projection.precision();
    if (!grouping_) return precision.prepare(role, tokens, ways);
    if (!precision.is_fp8()) return precision.prepare(role, grouping_->spread(tokens), ways);
    const Factor y = precision.room(role, {rows_, tokens.size(1)}, ways, nullptr);
    kernels::quantize(tokens, grouping_->sources, grouping_->places.size(1), y);
    return y;
  }

  /// A product, and the way back to a row for each token.
  void project(const Factor& a, const Factor& b, const Tensor& out, const Tensor& addend,
               const Tensor& bias = {}) const {
    if (!grouping_) return multiply(a, b, out, addend, bias);
    const Tensor rows = matrix(out.size(1));
    multiply(a, b, rows, {}, {}, starts_);
    grouping_->collect(rows, out, addend);
  }

  std::pair<Tensor, Factor> activate(const Factor& x) const {
    const std::pair result{matrix(up_.out()), room_for_value({.rows = true})};
    const Tensor bias = *up_bias_ ? joined_bias({*up_bias_}, dtype_) : Tensor();
    kernels::activate(unit_, factors(x, up_.forward_factor()), bias, row_weights_, result.first, result.second);
    return result;
  }

  /// `x` is absent unless it has been prepared.
  void write_up_gradients(Slots slots, const Factor& dhidden, const Factor& x) const {
    if (!any_wanted(slots)) return;
    up_.write_gradients(slots, dhidden, x.rows || x.columns ? x : prepare(up_, Role::input, *x_, {.columns = true}),
                        starts_);
  }

  /// Overwrites `hidden`.
  Factor through_down(const Tensor& gradient, const Tensor& hidden, Slots slots) const {
    const Slots down_slots = slots.last(down_.count());
    const Ways needed{slots[x_slot] != nullptr, any_wanted(slots.subspan(first_weight_slot, up_.count()))};
    const Factor dy = prepare(down_, Role::gradient, gradient, {true, any_wanted(down_slots)});
    const Factor value = room_for_value({.columns = any_wanted(down_slots)});
    const Factor dhidden = up_.precision().room(Role::gradient, hidden.shape(), needed, [&] { return hidden; });
    const auto sums = [&](Slot slot, int64_t count) {
      return slots[slot] ? Tensor::empty({count}, DType::f32, device_) : Tensor();
    };
    const Tensor dbias = sums(up_bias_slot, up_.out());
    const Tensor dweights = sums(routing_slot, rows_);
    kernels::activate_backward(unit_, factors(dy, down_.backward_factor()), row_weights_, hidden, dhidden, value, dbias,
                               dweights);

    if (dbias) slots[up_bias_slot]->add(dbias);
    if (dweights) slots[routing_slot]->add(grouping_->collect_pairs(dweights));
    down_.write_gradients(down_slots, dy, value, starts_);
    return dhidden;
  }

  Unit unit_;
  std::optional<Grouping> grouping_;
  Tensor starts_;
  Projection up_;
  Projection down_;
  DType dtype_;
  Device device_;
  int64_t rows_;

  Tensor row_weights_;
  Saved up_bias_;
  Saved x_;
  Factor x_copy_;  ///< in FP8 and transposed, which takes half the room of x_
  Saved hidden_;
};

}  // namespace

Tensor FeedForward::record(const char* op) const {
  const bool aligned = (up.front().size(0) | up.front().size(1)) % fp8_alignment == 0;
  Products products(*this, aligned && Precision(up.front()) && Precision(down.front()));
  const Tensor y = products.forward(*this);
  Tensors inputs{x, residual, routing_weights, up_bias, down_bias};
  inputs.append_range(up);
  inputs.append_range(down);
  return quern::record(op, inputs, y, std::move(products));
}

}  // namespace quern
