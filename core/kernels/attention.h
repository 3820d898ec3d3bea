// Attention that never stores its scores. On CUDA these take only what `has_fused_attention` accepts.
#pragma once

#include <quern/core/kernel.h>
#include <quern/core/kernels/philox.h>

namespace quern {

struct AttentionSpec {
  float scale = 1;
  bool causal = true;
  /// Over the probabilities, [batch, heads, seq, seq]. cuDNN draws its own mask from the key, offset and step.
  DropoutMask dropout;
};

/// q is [batch, seq, heads, dim]; k and v are [batch, seq, key_heads, dim], and v may have another dim. They have any
/// strides but the last, as have their gradients. y and dy are contiguous. `stats`, f32 [batch, heads, seq], is the
/// log-sum-exp of each row of scores. `step` is as for dropout.
QUERN_KERNEL(attention, AttentionSpec spec, In step, In q, In k, In v, Out y, Out stats)
QUERN_KERNEL(attention_backward, AttentionSpec spec, In step, In q, In k, In v, In y, In stats, In dy, Out dq, Out dk,
             Out dv)

/// The CPU takes everything; cuDNN takes bf16 heads of at most 128 whose rows are 16-byte aligned.
bool has_fused_attention(const Tensor& q, const Tensor& k, const Tensor& v);

}  // namespace quern
