#pragma once

#include <map>
#include <string>

#include <quern/autograd/fused.h>

namespace quern::nn {

/// The keys and values of the tokens that a decoder has seen, so that each later token costs only its own work.
/// Put it in every Batch of a sequence, under NoGrad or Evaluation. The decoder then gives the last token's logits
/// only.
class KvCache {
 public:
  KvCache() = default;
  /// There are no copies, which would write into the same tensors.
  KvCache(KvCache&&) = default;
  KvCache& operator=(KvCache&&) = default;

  /// The tokens before those of the call in progress.
  int64_t length() const { return length_; }
  void advance(int64_t tokens) { length_ += tokens; }

  /// As `attention`, but over the layer's earlier keys and values too, to which it adds k and v.
  Tensor attend(const std::string& layer, const Tensor& q, const Tensor& k, const Tensor& v, double scale);

 private:
  Tensor append(Tensor& room, const Tensor& x) const;

  int64_t length_ = 0;
  std::map<std::string, std::pair<Tensor, Tensor>> layers_;  ///< f32 [batch, key_heads, capacity, dim]
};

}  // namespace quern::nn
