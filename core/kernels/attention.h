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

/// Whether token `i` of a sample with these positions is its document's first. Padding, which is negative, is one too.
QUERN_PORTABLE bool starts_document(const int32_t* positions, int64_t i) {
  return i == 0 || positions[i] == 0 || (positions[i] < 0) != (positions[i - 1] < 0);
}

/// starts[b, i] = where in sample b the document of token i begins. Both are contiguous i32 [batch, seq].
QUERN_KERNEL(find_documents, In positions, Out starts)

/// q is [batch, seq, heads, dim]; k and v are [batch, seq, key_heads, dim], and v may have another dim. They have any
/// strides but the last, as have their gradients. y and dy are contiguous. `stats`, f32 [batch, heads, seq], is the
/// log-sum-exp of each row of scores. `step` is as for dropout.
///
/// `starts`, optional, keeps causal attention within documents. Each of q, k and v is then some of the heads of a
/// contiguous tensor, its gradient has the same strides, and only backward can read the stats.
QUERN_KERNEL(attention, AttentionSpec spec, In step, In starts, In q, In k, In v, Out y, Out stats)
QUERN_KERNEL(attention_backward, AttentionSpec spec, In step, In starts, In q, In k, In v, In y, In stats, In dy,
             Out dq, Out dk, Out dv)

constexpr int64_t head_alignment = 8;
/// The CPU takes everything; cuDNN takes bf16 heads whose rows are so aligned, up to a size.
bool has_fused_attention(const Tensor& q, const Tensor& k, const Tensor& v);

}  // namespace quern
