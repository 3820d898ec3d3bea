#pragma once

#include <quern/core/tensor.h>

namespace quern {

/// y = a b + bias + addend, off the tape, for matrices or stacks of them. Copies an operand only if its strides
/// do not suit the kernel.
void gemm(const Tensor& a, const Tensor& b, const Tensor& y, const Tensor& addend = {}, const Tensor& bias = {});

}  // namespace quern
