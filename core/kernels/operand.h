// The factors of matrix products, and their conversion to FP8.
#pragma once

#include <cmath>

#include <quern/core/kernel.h>
#include <quern/core/portable.h>

namespace quern {

/// How one tensor is scaled into FP8, as four floats on the device. The factor follows from earlier steps, so that a
/// kernel can write FP8 in the pass that makes the values. It is a power of two, and so rounds nothing itself.
struct Fp8Scale {
  float inverse;  ///< first, because cuBLASLt wants it 16-byte aligned
  float factor;
  float largest;  ///< magnitude in this step so far, before scaling
  float history;  ///< a maximum over earlier steps that fades

  /// Starts the next step. The largest value in the history will be at most `ceiling` once scaled.
  QUERN_PORTABLE void advance(bool counts, float ceiling) {
    constexpr float fade = 0.95F;
    constexpr int max_exponent = 60;  // so that a product of two inverses is a normal float
    if (counts && largest > 0 && std::isfinite(largest)) history = fmaxf(largest, fade * history);
    const int exponent = history > 0 ? ilogbf(ceiling) - ilogbf(history) - 1 : 0;
    factor = ldexpf(1, exponent > max_exponent ? max_exponent : exponent < -max_exponent ? -max_exponent : exponent);
    inverse = 1 / factor;
    largest = 0;
  }
};

/// A weight has three scales. Inputs and weights become e4m3, and gradients e5m2.
enum class Role : uint8_t { input, weight, gradient };
constexpr int64_t roles = 3;

/// Leaves values room to grow from one step to the next: 1.75 times in e4m3, and 28 times in e5m2. Larger ones clip.
QUERN_PORTABLE float ceiling_of(Role role) { return role == Role::gradient ? 2048 : 256; }

/// FP8 matrices are padded with zeros to multiples of this.
constexpr int64_t fp8_alignment = 16;

/// A matrix, or a stack of them. Tensor cores read FP8 only along the summed dimension, so backward needs a transposed
/// copy; other dtypes have none, and have a scale only so that it can be measured. Any member may be absent.
template <class T>
struct Operand {
  using Member = T;

  T rows;
  T columns;
  T scale;  ///< an Fp8Scale

  template <class F>
  auto map(F function) const {
    return Operand<decltype(function(rows))>{function(rows), function(columns), function(scale)};
  }
};

/// Writes x, a matrix or a stack with contiguous rows, to y's FP8 copies, and notes its largest magnitude.
/// With `sources`, y's row i is x's row sources[i] / `divisor`, or zero if that source is negative.
QUERN_KERNEL(quantize, In x, In sources, int64_t divisor, Operand<Out> y)
/// The same for the gradient of `cross_entropy`, from the logits and the losses that it found.
QUERN_KERNEL(quantize_loss_gradient, In logits, In targets, In losses, Operand<Out> y)
/// For scales[weights, roles, 4]. What the step has seen counts only if `applied`, one i32, is not 0.
QUERN_KERNEL(advance_scales, In applied, Out scales)

}  // namespace quern
