// Kernels compute in float. An f32 operand is used where it lies, with its own strides; any other goes through a
// contiguous copy. An absent operand has null data.
#pragma once

#include <vector>

#include <quern/core/view.h>

namespace quern::cpu {

template <class Byte>
class Floats {
 public:
  Floats(const Floats&) = delete;
  Floats& operator=(const Floats&) = delete;

  explicit operator bool() const { return static_cast<bool>(view_); }
  auto* data() const { return view_.template data<float>(); }
  /// The element at `offset`, or null for an absent operand.
  auto* at(int64_t offset) const { return view_ ? data() + offset : nullptr; }
  const View<Byte>& view() const { return view_; }

 protected:
  Floats(const View<Byte>& operand, bool load);
  ~Floats() = default;

 private:
  std::vector<float> copy_;
  View<Byte> view_;
};

class FloatInput : public Floats<const std::byte> {
 public:
  explicit FloatInput(const In& operand) : Floats(operand, true) {}
};

class FloatOutput : public Floats<std::byte> {
 public:
  /// With `load`, it starts with the operand's values.
  explicit FloatOutput(const Out& operand, bool load = false) : Floats(operand, load), operand_(operand) {}

  /// Makes the results the operand's. Call it once they are complete.
  void store() const;

 private:
  Out operand_;
};

}  // namespace quern::cpu
