#include <algorithm>

#include <quern/autograd/function.h>
#include <quern/autograd/tape.h>
#include <quern/core/storage.h>

namespace quern {

Saved::Saved(const Tensor& tensor) : tensor_(detach(tensor)), version_(tensor ? tensor.storage()->version() : 0) {}

const Tensor& Saved::operator*() const {
  require(!tensor_ || tensor_.storage()->version() == version_,
          "backward of {}: {} was overwritten after the forward pass saved it", current_pass().op, tensor_);
  return tensor_;
}

bool will_record(const Tensors& inputs) {
  return current_pass().records && std::ranges::any_of(inputs, wants_gradient);
}

Tensor record(const char* op, const Tensors& inputs, const Tensor& output, Backward backward) {
  auto single = [backward = std::move(backward)](const Tensors& dy, Slots dx) { backward(dy.front(), dx); };
  return record(op, inputs, Tensors{output}, std::move(single)).front();
}

Tensors record(const char* op, const Tensors& inputs, const Tensors& outputs, MultiBackward backward) {
  if (will_record(inputs)) return Tape::current()->add_op(op, inputs, outputs, std::move(backward));
  Tensors detached(outputs.size());
  std::ranges::transform(outputs, detached.begin(), detach);
  return detached;
}

}  // namespace quern
