// The ops in which a transformer spends its time. Each equals a composition of <quern/autograd/ops.h>, with fewer
// trips through memory. An input is converted to the dtype of the weights that it meets.
#pragma once

#include <optional>

#include <quern/autograd/ops.h>

namespace quern {

struct LinearOptions {
  Tensor residual;          ///< added to the result, inside the matrix product
  bool transposed = false;  ///< the weight is [in, out], as GPT-2 keeps it
};

/// x[..., in] times the transpose of weight[out, in], plus bias[out] if it is present.
Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias = {}, const LinearOptions& options = {});
/// Several projections of x, side by side in the result: one product if the weights follow each other in memory, as
/// parameters declared together do. There is a bias for each weight, or none.
Tensor joint_linear(const Tensor& x, const Tensors& weights, const Tensors& biases = {},
                    const LinearOptions& options = {});

/// Over the last dimension. `next` is the weight that will multiply the result, or the first of several joined ones.
/// If that runs in FP8, the norm converts its result as it goes.
Tensor rms_norm(const Tensor& x, const Tensor& weight, double eps, const Tensor& next = {});
Tensor layer_norm(const Tensor& x, const Tensor& weight, const Tensor& bias, double eps, const Tensor& next = {});

/// silu(gate) * up, where the last dimension of x holds the gates and then the ups.
Tensor swiglu(const Tensor& x);
/// down(silu(gate x) * up x) + residual, where gate and up are [hidden, width], and down is [width, hidden].
Tensor swiglu_mlp(const Tensor& x, const Tensor& gate, const Tensor& up, const Tensor& down,
                  const Tensor& residual = {});
/// linear(gelu_tanh(linear(x, up, up_bias)), down, down_bias), as wide as x. The biases may be absent.
Tensor gelu_mlp(const Tensor& x, const Tensor& up, const Tensor& up_bias, const Tensor& down, const Tensor& down_bias,
                const LinearOptions& options = {});

/// Does nothing to x in evaluation. `residual`, if present, is added to the result.
Tensor dropout(const Tensor& x, double probability, const Tensor& residual = {});

struct RopeOptions {
  int64_t query_heads = 0;
  int64_t key_heads = 0;
  /// If these are present, each query and key head is RMS-normalised first.
  Tensor query_norm;
  Tensor key_norm;
  double eps = 1e-6;
};

/// Rotates the first query_heads + key_heads of x[batch, seq, heads, head_dim]; any further heads pass through.
/// table[seq, head_dim], in f32, holds each position's cosines and then its sines, and gets no gradient. Where samples
/// differ in their positions, it is [batch, seq, head_dim].
Tensor rope(const Tensor& x, const Tensor& table, const RopeOptions& options);

struct AttentionOptions {
  bool causal = true;
  std::optional<double> scale;  ///< of the scores; by default 1 / sqrt(head_dim)
  double dropout = 0;
  /// Optional, i32 [batch, seq]: keeps causal attention within documents. One starts at each 0, and a run of negative
  /// positions is one too.
  Tensor positions;
};

/// q is [batch, seq, heads, head_dim]; k and v may have fewer heads, which groups of query heads share.
/// Gives [batch, seq, heads, v's head_dim].
Tensor attention(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionOptions& options = {});
/// The same for qkv[batch, seq, heads + 2 * key_heads, head_dim], whose gradient is then written in one piece.
Tensor packed_attention(const Tensor& qkv, int64_t key_heads, const AttentionOptions& options = {});
/// Attention from general ops, which stores the scores. The other two use it where a device has no fused kernel.
/// Here q may be shorter than k and v, and then belongs to their last tokens.
Tensor composed_attention(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionOptions& options = {});

/// The cross-entropy of logits[..., classes] against i32 targets[...], summed in f32. Negative targets are not scored.
Tensor cross_entropy(const Tensor& logits, const Tensor& targets);
/// cross_entropy(linear(input, weight), targets), with the logits of only `chunk_rows` rows alive at once and nothing
/// recomputed. 0 picks a size that suits the device.
Tensor linear_cross_entropy(const Tensor& input, const Tensor& weight, const Tensor& targets, int64_t chunk_rows = 0);

}  // namespace quern
