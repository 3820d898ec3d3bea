#pragma once

#include <cmath>
#include <cstdint>
#include <numbers>

#include <quern/core/portable.h>

namespace quern {

/// The learning rate as a function of the step. It is evaluated on the device.
struct Schedule {
  enum class Type : uint8_t { constant, linear, cosine, wsd };

  Type type = Type::constant;
  int64_t warmup_steps = 0;
  int64_t total_steps = 0;
  int64_t decay_steps = 0;  ///< wsd holds the peak until this many steps are left, then falls linearly
  float min_lr = 0;

  /// `step` counts from 1. The first step of the decay still has the peak; min_lr follows the last.
  QUERN_PORTABLE float rate(float peak, int64_t step) const {
    if (step <= warmup_steps)
      return static_cast<float>(double{peak} * static_cast<double>(step) / static_cast<double>(warmup_steps));
    const int64_t start = type == Type::wsd ? total_steps - decay_steps : warmup_steps;
    if (type == Type::constant || step <= start) return peak;
    if (step > total_steps) return min_lr;
    const double done = static_cast<double>(step - 1 - start) / static_cast<double>(total_steps - start);
    const double left = type == Type::cosine ? 0.5 * (1 + std::cos(std::numbers::pi * done)) : 1 - done;
    return static_cast<float>(min_lr + (double{peak} - min_lr) * left);
  }
};

}  // namespace quern
