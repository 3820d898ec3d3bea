// An update never asks the host anything: one thread plans it, from the gradient norm and counters on the device,
// and then one pass over each run of parameters clips, updates and writes the compute copy.
#pragma once

#include <bit>
#include <cmath>

#include <quern/core/kernel.h>
#include <quern/core/kernels/philox.h>
#include <quern/core/portable.h>
#include <quern/core/schedule.h>

namespace quern {

/// The optimizer's scalars. They live in an i32 tensor of this size, so that a graph replay advances them.
struct UpdateState {
  int32_t steps = 0;    ///< skipped ones included; the schedule follows this
  int32_t updates = 0;  ///< applied ones; Adam's bias correction follows this
  int32_t skips_in_a_row = 0;
  float peak_lr = 0;

  // The plan of the latest step.
  int32_t applied = 1;
  float lr = 0;
  float grad_norm = 0;
  float grad_scale = 1;
  float first_correction = 1;
  float second_correction = 1;

  QUERN_PORTABLE bool skipped() const { return applied == 0; }
};

struct UpdatePolicy {
  Schedule schedule;
  float max_grad_norm = 0;  ///< 0: no clipping
  double beta1 = 0;
  double beta2 = 0;

  /// A negative sum cancels the step: nothing is updated, and it does not count.
  QUERN_PORTABLE void plan(float sum_of_squares, UpdateState& state) const {
    state.applied = 0;
    if (sum_of_squares < 0) return;
    state.lr = schedule.rate(state.peak_lr, ++state.steps);
    state.grad_norm = sqrtf(sum_of_squares);
    if (!std::isfinite(state.grad_norm)) {
      ++state.skips_in_a_row;
      return;
    }
    state.applied = 1;
    state.skips_in_a_row = 0;
    const double updates = ++state.updates;
    state.grad_scale = max_grad_norm > 0 ? fminf(1, max_grad_norm / (state.grad_norm + 1e-6F)) : 1;
    state.first_correction = static_cast<float>(1 / (1 - std::pow(beta1, updates)));
    state.second_correction = static_cast<float>(1 / std::sqrt(1 - std::pow(beta2, updates)));
  }
};

struct AdamWRule {
  float first_rate = 0;   ///< 1 - beta1
  float second_rate = 0;  ///< 1 - beta2
  float eps = 0;
  float weight_decay = 0;

  QUERN_PORTABLE void operator()(const UpdateState& state, float grad, float& weight, float& m, float& v) const {
    const float g = grad * state.grad_scale;
    m += first_rate * (g - m);
    v += second_rate * (g * g - v);
    const float direction = m * state.first_correction / (sqrtf(v) * state.second_correction + eps);
    weight -= state.lr * (direction + weight_decay * weight);
  }
};

/// The decay joins the gradient before the momentum, as in PyTorch.
struct SgdRule {
  float momentum = 0;
  float weight_decay = 0;

  QUERN_PORTABLE void operator()(const UpdateState& state, float grad, float& weight, float& m, float& /*v*/) const {
    m = momentum * m + grad * state.grad_scale + weight_decay * weight;
    weight -= state.lr * m;
  }
};

/// Rounds moments to bf16, up or down with the odds that keep their mean: the nearest value would lose every change
/// below 1 in 512, and stall a moment that forgets slowly. The draws depend on the update and the place in the run
/// alone, so replicas, replays and resumed runs all make the same ones.
class MomentRounding {
 public:
  /// The neighbours that one Philox block decides.
  static constexpr int size = 4;

  /// For the elements from `first`, a multiple of `size`.
  QUERN_PORTABLE MomentRounding(const UpdateState& state, int64_t first)
      : draws_(philox(key, first / size, state.updates)) {}

  QUERN_PORTABLE void operator()(int lane, float& m, float& v) const {
    m = rounded(m, draws_[lane] & 0xffffU);
    v = rounded(v, draws_[lane] >> 16U);
  }

 private:
  static constexpr uint64_t key = 1;

  QUERN_PORTABLE static float rounded(float x, uint32_t draw) {
    return std::bit_cast<float>((std::bit_cast<uint32_t>(x) + draw) & 0xffff0000U);
  }

  RandomBits draws_;
};

QUERN_KERNEL(plan_update, UpdatePolicy policy, In sum_of_squares, Out state)

/// Flat f32 tensors at any alignment. An absent moment counts as 0; `compute` is an optional bf16 copy of the weights.
/// AdamW's moments may both be bf16 instead. Nothing is written if the step is skipped.
QUERN_KERNEL(adamw, AdamWRule rule, In state, In grad, Out weights, Out m, Out v, Out compute)
QUERN_KERNEL(sgd, SgdRule rule, In state, In grad, Out weights, Out m, Out compute)

}  // namespace quern
