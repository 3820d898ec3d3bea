#include <array>
#include <cmath>
#include <limits>

#include <quern/autograd/function.h>
#include <quern/autograd/fused.h>
#include <quern/autograd/fused/mask.h>
#include <quern/autograd/ops/checks.h>
#include <quern/core/kernels/attention.h>
#include <quern/core/raw.h>

namespace quern {
namespace {

using Qkv = std::array<Tensor, 3>;

void check_shapes(const Tensor& q, const Tensor& k, const Tensor& v) {
  require_floating("attention", q);
  require_same_device("attention", q, {k, v});
  const bool fits = q.rank() == 4 && k.rank() == 4 && v.rank() == 4 && q.size(1) <= k.size(1) &&
                    q.shape().without(2).without(1) == k.shape().without(2).without(1) &&
                    k.shape().without(3) == v.shape().without(3) && k.size(2) > 0 && q.size(2) % k.size(2) == 0;
  require(fits && q.dtype() == k.dtype() && q.dtype() == v.dtype(),
          "attention: q {}, k {} and v {} are not [batch, seq, heads, head_dim], with key heads that divide the heads",
          q, k, v);
}

double scale_of(const AttentionOptions& options, const Tensor& q) {
  return options.scale.value_or(1 / std::sqrt(static_cast<double>(q.size(3))));
}

/// Absent without positions.
Tensor document_starts(const AttentionOptions& options, const Tensor& q, const Tensor& k) {
  const Tensor& positions = options.positions;
  if (!positions) return {};
  require(options.causal && q.size(1) == k.size(1),
          "attention: positions need causal attention, and a query for each key");
  require(positions.dtype() == DType::i32 && positions.shape() == Shape{q.size(0), q.size(1)},
          "attention: the positions for q {} must be i32[batch, seq], not {}", q, positions);
  require_same_device("attention", q, {positions});
  Tensor starts = raw::empty_like(positions);
  kernels::find_documents(raw::contiguous(positions), starts);
  return starts;
}

/// Takes scores[batch, heads, queries, keys] out of the softmax where the key is later, or in an earlier document.
Tensor hide_keys(const Tensor& scores, const Tensor& starts) {
  const int64_t count = scores.size(-1);
  const int64_t queries = scores.size(-2);
  const Tensor keys = cast(arange(count, scores.device()), DType::f32);
  Tensor hidden = less(unsqueeze(slice(keys, 0, count - queries, count), 1), keys);
  if (starts) hidden = hidden + less(keys, reshape(cast(starts, DType::f32), {starts.size(0), 1, queries, 1}));
  return where(hidden, Tensor::full({}, -std::numeric_limits<double>::infinity(), DType::f32, scores.device()), scores);
}

Qkv unpack(const Tensor& qkv, int64_t key_heads) {
  const int64_t heads = qkv.size(2) - 2 * key_heads;
  return {raw::slice(qkv, 2, 0, heads), raw::slice(qkv, 2, heads, heads + key_heads),
          raw::slice(qkv, 2, heads + key_heads, qkv.size(2))};
}

/// Whether heads miss the fused kernel only by their size, which zeros can make up without doubling it.
bool needs_padding(const Tensor& x) {
  const int64_t dim = x.size(3);
  return x.device() == Device::cuda && x.dtype() == DType::bf16 && dim > head_alignment && dim % head_alignment != 0;
}

Tensor padded(const Tensor& x) {
  if (!needs_padding(x)) return x;
  const int64_t zeros = head_alignment - x.size(3) % head_alignment;
  return concat({x, raw::expand(Tensor::zeros({}, x.dtype(), x.device()), x.shape().with(3, zeros))}, 3);
}

AttentionOptions with_scale_of(const Tensor& q, AttentionOptions options) {
  options.scale = scale_of(options, q);
  return options;
}

/// Zeros that pad the values come out as zeros.
Tensor unpadded(const Tensor& y, const Tensor& v) {
  return needs_padding(v) ? split(y, 3, {v.size(3), y.size(3) - v.size(3)}).front() : y;
}

/// Runs the forward kernel, and keeps what the backward one needs.
class FusedAttention {
 public:
  FusedAttention(const Qkv& inputs, const AttentionOptions& options) : q_(inputs[0]), k_(inputs[1]), v_(inputs[2]) {
    const Tensor& q = inputs[0];
    const Tensor y = Tensor::empty(q.shape().with(3, (*v_).size(3)), q.dtype(), q.device());
    const Tensor stats = Tensor::empty({q.size(0), q.size(2), q.size(1)}, DType::f32, q.device());
    const DrawnMask drawn = draw_mask(options.dropout, stats.numel() * q.size(1));
    spec_ = {static_cast<float>(scale_of(options, q)), options.causal, drawn.mask};
    starts_ = Saved(document_starts(options, q, *k_));
    kernels::attention(spec_, drawn.step, *starts_, q, *k_, *v_, y, stats);
    step_ = Saved(drawn.step);
    y_ = Saved(y);
    stats_ = Saved(stats);
  }

  const Tensor& result() const { return *y_; }
  Qkv empty_gradients() const { return {raw::empty_like(*q_), raw::empty_like(*k_), raw::empty_like(*v_)}; }

  void backward(const Tensor& dy, const Qkv& into) const {
    // cuDNN needs 16-byte alignment, which a view into the middle of a buffer may lack.
    const Tensor dense = dy.offset() % head_alignment == 0 ? raw::contiguous(dy) : raw::clone(dy);
    kernels::attention_backward(spec_, *step_, *starts_, *q_, *k_, *v_, *y_, *stats_, dense, into[0], into[1], into[2]);
  }

 private:
  AttentionSpec spec_;
  Saved q_, k_, v_, y_, stats_, step_, starts_;
};

}  // namespace

Tensor attention(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionOptions& options) {
  check_shapes(q, k, v);
  require(q.size(1) == k.size(1), "attention: q {} and k {} differ in length", q, k);
  if (needs_padding(q) || needs_padding(v))
    return unpadded(attention(padded(q), padded(k), padded(v), with_scale_of(q, options)), v);
  const auto dense_heads = [&](const Tensor& x) {
    if (options.positions) return raw::contiguous(x);
    const bool usable = x.strides()[3] == 1 && x.strides()[0] > 0 && x.strides()[1] > 0 && x.strides()[2] > 0;
    return usable ? x : raw::clone(x);
  };
  const Qkv inputs{dense_heads(q), dense_heads(k), dense_heads(v)};
  if (!has_fused_attention(inputs[0], inputs[1], inputs[2])) return composed_attention(q, k, v, options);

  const FusedAttention fused(inputs, options);
  return record("attention", {q, k, v}, fused.result(), [fused](const Tensor& dy, Slots dx) {
    const Qkv gradients = fused.empty_gradients();
    fused.backward(dy, gradients);
    for (size_t i = 0; i < gradients.size(); ++i) {
      if (dx[i]) dx[i]->add(gradients[i]);
    }
  });
}

Tensor packed_attention(const Tensor& qkv, int64_t key_heads, const AttentionOptions& options) {
  require(qkv.rank() == 4 && key_heads > 0 && qkv.size(2) >= 3 * key_heads,
          "attention: {} is not [batch, seq, heads + 2 * key_heads, head_dim] with {} key heads", qkv, key_heads);
  if (needs_padding(qkv)) return unpadded(packed_attention(padded(qkv), key_heads, with_scale_of(qkv, options)), qkv);
  const Qkv inputs = unpack(raw::contiguous(qkv), key_heads);
  const auto& [q, k, v] = inputs;
  check_shapes(q, k, v);
  if (!has_fused_attention(q, k, v)) {
    const Tensors parts = split(qkv, 2, {q.size(2), key_heads, key_heads});
    return composed_attention(parts[0], parts[1], parts[2], options);
  }

  const FusedAttention fused(inputs, options);
  return record("attention", {qkv}, fused.result(),
                [fused, key_heads, shape = qkv.shape()](const Tensor& dy, Slots dx) {
                  const Tensor gradient = Tensor::empty(shape, dy.dtype(), dy.device());
                  fused.backward(dy, unpack(gradient, key_heads));
                  dx[0]->add(gradient);
                });
}

Tensor composed_attention(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionOptions& options) {
  check_shapes(q, k, v);
  const Tensor starts = document_starts(options, q, k);
  // The query heads of a group are stacked into one matrix, so that their keys and values are not copied for each.
  const auto stacked = [&](const Tensor& x) {
    return reshape(transpose(cast(x, DType::f32), 1, 2), {k.size(0), k.size(2), -1, x.size(3)});
  };
  Tensor scores = matmul(stacked(q), transpose(stacked(k))) * scale_of(options, q);
  if (options.causal && q.size(1) > 1) {
    scores = reshape(hide_keys(reshape(scores, {q.size(0), q.size(2), q.size(1), k.size(1)}), starts), scores.shape());
  }
  const Tensor y = matmul(dropout(softmax(scores), options.dropout), stacked(v));
  return cast(transpose(reshape(y, {q.size(0), q.size(2), q.size(1), v.size(3)}), 1, 2), q.dtype());
}

}  // namespace quern
