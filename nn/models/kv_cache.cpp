#include <quern/autograd/pass.h>
#include <quern/core/raw.h>
#include <quern/nn/models/kv_cache.h>

namespace quern::nn {

Tensor KvCache::attend(const std::string& layer, const Tensor& q, const Tensor& k, const Tensor& v, double scale) {
  require(!current_pass().records, "a KvCache passes no gradient; use it under Evaluation");
  auto& [keys, values] = layers_[layer];
  const Tensor all_keys = append(keys, k);
  const Tensor all_values = append(values, v);
  // A prompt may be long, and the fused kernel stores no scores.
  if (length_ == 0) return attention(q, k, v, {.scale = scale});
  return cast(composed_attention(cast(q, DType::f32), all_keys, all_values, {.scale = scale}), q.dtype());
}

/// Gives all that the room then holds, as [batch, seq, key_heads, dim]. It is kept as composed attention reads it.
Tensor KvCache::append(Tensor& room, const Tensor& x) const {
  const Tensor by_head = raw::transpose(x, 1, 2);
  require(length_ == 0 || (room && room.shape().without(2) == by_head.shape().without(2)),
          "KvCache: {} does not go on from the {} tokens that it holds", x, length_);
  const int64_t end = length_ + x.size(1);
  if (!room || room.size(2) < end) {
    const Tensor larger = Tensor::empty(by_head.shape().with(2, 2 * end), DType::f32, x.device());
    if (room) raw::copy(raw::slice(room, 2, 0, length_), raw::slice(larger, 2, 0, length_));
    room = larger;
  }
  raw::copy(by_head, raw::slice(room, 2, length_, end));
  return raw::transpose(raw::slice(room, 2, 0, end), 1, 2);
}

}  // namespace quern::nn
