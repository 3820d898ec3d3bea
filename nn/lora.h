// Low-rank adaptation (LoRA), applied to a model from outside. Names and first values are PEFT's.
#pragma once

#include <string>
#include <vector>

#include <quern/nn/layers.h>
#include <quern/nn/lora/options.h>

namespace quern::nn {

/// Freezes every parameter, and gives each target, a Linear or a part of a JointLinear, the two that are trained:
/// "lora_A.weight" and "lora_B.weight". B starts at zero. Call it once, before the model has memory.
/// A target that matches nothing, or that matches any other kind of matrix, is an InputError.
void apply_lora(ModuleBase& model, const LoraOptions& options = {});

struct AdaptedWeight {
  Parameter weight;
  bool transposed = false;  ///< the weight is [in, out]
  Parameter a;
  Parameter b;
  double alpha = 1;
  double dropout = 0;

  /// The whole f32 weight that needs no adapter. On a sharded model, all processes must call it together.
  Tensor merged() const;
};

/// Empty without LoRA.
std::vector<AdaptedWeight> adapted_weights(ModuleBase& model);
/// The shortest `target_modules` that match just what has adapters.
std::vector<std::string> adapted_targets(ModuleBase& model);

}  // namespace quern::nn
