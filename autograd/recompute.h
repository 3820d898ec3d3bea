#pragma once

#include <functional>

#include <quern/core/tensor.h>

namespace quern {

/// Calls `function`, keeps only its inputs, and calls it again in backward, with the same random draws. It changes no
/// bit of any gradient. `function` must outlive this call, and do the same both times. A tensor that has changed in
/// between is an error. So is a result that differs, at the next read; a GPU checks that only in deterministic mode.
/// Only its results have gradients: a backward through any other tensor that it computed is an error.
Tensors recompute(std::function<Tensors(const Tensors&)> function, const Tensors& inputs);

}  // namespace quern
