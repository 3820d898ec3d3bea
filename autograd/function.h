// How an op, ours or a user's, becomes differentiable:
//
//   Tensor square(const Tensor& x) {
//     const Tensor y = detach(x) * detach(x);
//     return record("square", {x}, y, [x = Saved(x)](const Tensor& dy, Slots dx) { dx[0]->add(2 * *x * dy); });
//   }
#pragma once

#include <functional>
#include <span>

#include <quern/autograd/gradient.h>

namespace quern {

/// A slot for each input, null where no gradient is wanted. At least one is not null.
class Slots : public std::span<GradientSlot* const> {
 public:
  /// A pointer that throws where it would crash.
  struct Pointer {
    GradientSlot* slot;
    size_t input;

    explicit operator bool() const { return slot != nullptr; }
    operator GradientSlot*() const { return slot; }  // NOLINT(google-explicit-constructor)
    GradientSlot* operator->() const;
  };

  Slots(span slots) : span(slots) {}  // NOLINT(google-explicit-constructor)
  Pointer operator[](size_t input) const;
};

/// It must give a gradient to every input that wants one. `dy` may have any strides, as after a sum or a transpose.
using Backward = std::function<void(const Tensor& dy, Slots dx)>;
/// So must this, though the gradient of an output that nothing used is absent.
using MultiBackward = std::function<void(const Tensors& dy, Slots dx)>;

/// A tensor kept for backward. Capture tensors in a backward function only through this.
class Saved {
 public:
  Saved() = default;
  explicit Saved(const Tensor& tensor);
  /// Throws if the tensor was overwritten since.
  const Tensor& operator*() const;

 private:
  Tensor tensor_;
  int64_t version_ = 0;
};

/// Whether an op on these inputs will go on the tape.
bool will_record(const Tensors& inputs);

/// Returns `output`, computed from detached inputs, as the result of `op`. `backward` runs at most once, and what it
/// holds is released then.
Tensor record(const char* op, const Tensors& inputs, const Tensor& output, Backward backward);
Tensors record(const char* op, const Tensors& inputs, const Tensors& outputs, MultiBackward backward);

}  // namespace quern
