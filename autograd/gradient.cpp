#include <quern/autograd/gradient.h>
#include <quern/autograd/ops/checks.h>
#include <quern/autograd/pass.h>
#include <quern/core/kernels/elementwise.h>
#include <quern/core/raw.h>

namespace quern {
namespace {

GradientSlot& leaf_slot(const char* what, const Tensor& x) {
  require(wants_gradient(x) && x.origin().slot->is_leaf() && !x.origin().slot->tally(),
          "{}: {} was not made by `variable`; a parameter has full_gradient()", what, x);
  return *x.origin().slot;
}

}  // namespace

std::shared_ptr<GradientSlot> GradientSlot::of_result(const Tensor& result) {
  auto slot = std::make_shared<GradientSlot>();
  slot->shape_ = result.shape();
  slot->dtype_ = result.dtype();
  slot->device_ = result.device();
  return slot;
}

std::shared_ptr<GradientSlot> GradientSlot::of_leaf(const Tensor& buffer, std::string name,
                                                    std::shared_ptr<int64_t> tally) {
  auto slot = of_result(buffer);
  slot->value_ = buffer;
  slot->leaf_ = true;
  slot->name_ = std::move(name);
  slot->tally_ = std::move(tally);
  return slot;
}

std::shared_ptr<GradientSlot> GradientSlot::of_variable(const Tensor& x) {
  // It always adds to its sum, since a graph cannot ask whether there is one yet.
  auto slot = of_leaf(Tensor::zeros(x.shape(), x.dtype(), x.device()), fmt::format("the variable {}", x));
  slot->written_ = true;
  return slot;
}

void GradientSlot::note_contribution() {
  written_ = true;
  ++contributions_;
  if (tally_) ++*tally_;
  if (leaf_ && current_pass().on_leaf_gradient) current_pass().on_leaf_gradient(*this);
}

void GradientSlot::add(const Tensor& gradient) {
  require(gradient && is_floating(gradient.dtype()) && gradient.shape() == shape_, "{} is no gradient for {}{}",
          gradient, dtype_, shape_);
  require(gradient.device() == device_, "the gradient {} is on {}, but its tensor on {}", gradient, gradient.device(),
          device_);
  if (!written_ && !leaf_) {
    value_ = raw::cast(gradient, dtype_);
    note_contribution();
    return;
  }
  write([&](const Tensor& out, const Tensor& addend) {
    if (addend) {
      kernels::binary(fn::Add{}, addend, gradient, out);
    } else {
      raw::copy(gradient, out);
    }
  });
}

void GradientSlot::write(const Writer& writer) {
  const Tensor out = leaf_ ? value_ : Tensor::empty(shape_, dtype_, device_);
  writer(out, written_ ? raw::contiguous(value_) : Tensor());
  value_ = out;
  note_contribution();
}

void GradientSlot::write(DType dtype, const Writer& writer) {
  if (dtype == dtype_) {
    write(writer);
    return;
  }
  const Tensor contribution = Tensor::empty(shape_, dtype, device_);
  writer(contribution, {});
  add(contribution);
}

void GradientSlot::scatter(const std::function<void(const Tensor& total)>& adder) {
  write(DType::f32, [&](const Tensor& out, const Tensor& addend) {
    if (!addend) {
      raw::fill(out, 0);
    } else if (!leaf_) {
      raw::copy(addend, out);
    }
    adder(out);
  });
}

bool GradientSlot::write_together(std::span<GradientSlot* const> slots, const Writer& writer) {
  return write_together(slots, writer, raw::join);
}

bool GradientSlot::write_together(std::span<GradientSlot* const> slots, const Writer& writer,
                                  const std::function<Tensor(std::span<const Tensor>)>& join) {
  Tensors buffers;
  for (const GradientSlot* slot : slots) {
    if (slot == nullptr || !slot->leaf_ || slot->written_ != slots.front()->written_) return false;
    buffers.push_back(slot->value_);
  }
  const Tensor joined = join(buffers);
  if (!joined) return false;
  writer(joined, slots.front()->written_ ? joined : Tensor());
  for (GradientSlot* slot : slots) slot->note_contribution();
  return true;
}

Tensor GradientSlot::take() {
  Tensor result = value();
  written_ = false;
  if (!leaf_) value_ = {};
  return result;
}

Tensor variable(const Tensor& x) {
  require_floating("variable", x);
  return x.with_origin({.slot = GradientSlot::of_variable(x)});
}

Tensor gradient(const Tensor& variable) {
  const Tensor sum = leaf_slot("gradient", variable).value();
  return sum ? raw::clone(sum) : Tensor::zeros(variable.shape(), variable.dtype(), variable.device());
}

void clear_gradient(const Tensor& variable) {
  if (const Tensor sum = leaf_slot("clear_gradient", variable).value()) raw::fill(sum, 0);
}

}  // namespace quern
