#include <algorithm>

#include <quern/autograd/function.h>
#include <quern/autograd/reads.h>
#include <quern/autograd/tape.h>
#include <quern/core/storage.h>

namespace quern {
namespace {

/// Whatever else the tape saw of an output would get no gradient.
void require_detached(const char* op, const Tensors& inputs, const Tensor& output) {
  const auto is_output = [&](const Tensor& input) { return input.origin().slot == output.origin().slot; };
  require(!wants_gradient(output) || std::ranges::any_of(inputs, is_output),
          "{}: its output {} is on the tape already; compute it from detached inputs, and pass them all to `record`",
          op, output);
}

/// For the results of an op that is not recorded: why a backward must not take them for constants, if it must not.
std::shared_ptr<Tape> refusal_after(const Tensors& inputs) {
  if (!current_pass().differentiates()) return nullptr;
  for (const Tensor& x : inputs) {
    if (wants_gradient(x)) {
      return Tape::refusing(
          "a tensor that left a recomputed module or region other than as its result, and so has no gradient; return "
          "it, pass it to add_auxiliary_loss, or detach it");
    }
    if (x.origin().tape) return x.origin().tape;
  }
  return nullptr;
}

void run_checked(const MultiBackward& backward, const Tensors& dy, Slots dx) {
  std::vector<int64_t> before;
  for (const GradientSlot* slot : dx) before.push_back(slot != nullptr ? slot->contributions() : 0);
  const auto postponed = [] { return current_pass().postponed ? current_pass().postponed->size() : 0; };
  const size_t postponed_before = postponed();
  backward(dy, dx);
  const bool may_follow = postponed() > postponed_before;
  for (size_t i = 0; i < dx.size(); ++i) {
    require(!dx[i] || (may_follow && dx[i]->is_leaf()) || dx[i]->contributions() > before[i],
            "input {0} wants a gradient and got none; add one to dx[{0}], or pass that input detached", i);
  }
}

}  // namespace

Slots::Pointer Slots::operator[](size_t input) const {
  require(input < size(), "there is no dx[{}], since {} inputs were recorded", input, size());
  return {data()[input], input};
}

GradientSlot* Slots::Pointer::operator->() const {
  require(slot != nullptr, "input {0} wants no gradient; ask `if (dx[{0}])` first", input);
  return slot;
}

Saved::Saved(const Tensor& tensor) : tensor_(detach(tensor)), version_(tensor ? tensor.storage()->version() : 0) {}

const Tensor& Saved::operator*() const {
  require(!tensor_ || tensor_.storage()->version() == version_, "{} was overwritten after the forward pass saved it",
          tensor_);
  return tensor_;
}

bool will_record(const Tensors& inputs) {
  return current_pass().records && std::ranges::any_of(inputs, wants_gradient);
}

Tensor record(const char* op, const Tensors& inputs, const Tensor& output, Backward backward) {
  require(backward != nullptr, "{}: its backward function is empty", op);
  auto single = [backward = std::move(backward)](const Tensors& dy, Slots dx) { backward(dy.front(), dx); };
  return record(op, inputs, Tensors{output}, std::move(single)).front();
}

Tensors record(const char* op, const Tensors& inputs, const Tensors& outputs, MultiBackward backward) {
  require(backward != nullptr, "{}: its backward function is empty", op);
  for (const Tensor& output : outputs) require_detached(op, inputs, output);
  if (Reads* reads = current_pass().reads) reads->see(op, inputs, outputs);
  if (will_record(inputs)) {
    auto checked = [backward = std::move(backward)](const Tensors& dy, Slots dx) { run_checked(backward, dy, dx); };
    return Tape::current()->add_op(op, inputs, outputs, std::move(checked));
  }
  const Origin origin{.tape = refusal_after(inputs)};
  Tensors results;
  for (const Tensor& output : outputs)
    results.push_back(output.with_origin(is_floating(output.dtype()) ? origin : Origin()));
  return results;
}

}  // namespace quern
