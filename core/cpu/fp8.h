// FP8 by emulation: the same codes as a GPU's, so that tests without one see the same rounding.
#pragma once

#include <vector>

#include <quern/core/kernels/operand.h>

namespace quern::cpu {

/// A matrix, or a stack, in f32 with its scale applied if it was FP8, and otherwise as it was.
class Decoded {
 public:
  Decoded(const In& x, const In& scale);
  Decoded(const Decoded&) = delete;
  Decoded& operator=(const Decoded&) = delete;

  const In& view() const { return view_; }

 private:
  std::vector<float> values_;
  In view_;
};

/// Where a kernel puts an operand's values as contiguous floats.
class OperandOutput {
 public:
  OperandOutput(const Operand<Out>& operand, int64_t rows, int64_t width);

  float* row(int64_t index) const { return data_ + index * width_; }
  /// Makes them the operand's.
  void store() const;

 private:
  Operand<Out> operand_;
  int64_t rows_;
  int64_t width_;
  std::vector<float> copy_;
  float* data_;
};

}  // namespace quern::cpu
