#pragma once

#include <quern/core/kernels/philox.h>
#include <quern/core/view.h>

namespace quern::cuda {

/// The device scalars from which cuDNN draws its dropout mask.
struct AttentionSeed {
  alignas(16) uint64_t seed;
  alignas(16) uint64_t offset;
};

/// Makes them in scratch memory, on the device, so that a graph replay sees the current step.
AttentionSeed* make_attention_seed(const DropoutMask& mask, const In& step);

}  // namespace quern::cuda
