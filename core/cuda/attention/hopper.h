#pragma once

#include <quern/core/cuda/attention/documents.h>

namespace quern::cuda::hopper {

/// For causal heads of 64 or 128, without dropout. It returns false, having launched nothing, for any others, for work
/// that would not fill the GPU, and in deterministic mode. Short documents are left for `redo_short_documents`, as
/// cuDNN leaves them.
bool attention_backward(const AttentionInputs& inputs, const In& y, const In& stats, const In& dy, const Out& dq,
                        const Out& dk, const Out& dv);

}  // namespace quern::cuda::hopper
