#pragma once

#include <quern/autograd/products/precision.h>
#include <quern/nn/module.h>

namespace quern::nn {

/// Runs the products of a model's weights in FP8 during training, with one scale for each tensor that follows from the
/// steps before. A first step, and one after weights were loaded without these scales, runs in the model's own dtype
/// and measures them; evaluation runs in that dtype too. `dist::Step` drives this; a hand-written loop calls
/// `finish_step`.
class Fp8 final : public ModuleBase {
 public:
  /// Call it before the model has memory. It takes every matrix whose sizes are multiples of 16 and at least 32, and a
  /// head of any vocabulary, except those whose names match a glob in `exclude`. A glob that matches none is an error.
  static Fp8& apply(ModuleBase& model, const std::vector<std::string>& exclude = {});
  /// Null for a model without.
  static Fp8* of(ModuleBase& model);

  /// Of its one parameter. A checkpoint may have that or lack it, whichever model it is loaded into.
  static constexpr std::string_view scales_name = "fp8.scales";

  /// Use `apply`.
  Fp8(ModuleBase& model, Parameters weights);

  /// Renews the scales from all processes' measurements, if `applied` (see Optimizer::applied) is not 0.
  /// A step that only measures waits for that, and if it was not applied, the next one measures again.
  void finish_step(const Tensor& applied);
  /// Takes in any weights or scales that were assigned. Each call of the model does so.
  void refresh();
  /// Whether the next step only measures, as of the last `refresh`.
  bool is_calibrating() const { return state_.calibrating; }

 private:
  void find_storages();
  void drop_copies() const;

  Parameters weights_;
  Parameter scales_;
  Fp8Weights state_;
  int64_t seen_weights_ = 0;  ///< counts of assignments
  int64_t seen_scales_ = 0;
};

}  // namespace quern::nn
