#include <algorithm>

#include <quern/core/kernels/attention.h>

namespace quern {
namespace {

/// Whether cuDNN has both directions for heads of these sizes.
bool gpu_takes_heads(int64_t key_dim, int64_t value_dim) {
  const int major = compute_capability() / 10;
  if (key_dim == 192 && value_dim == 128) return major == 9 || major == 10;
  if (key_dim == 256 && value_dim == 256) return major == 9;
  return key_dim <= 128 && value_dim <= 128;
}

}  // namespace

bool has_fused_attention(const Tensor& q, const Tensor& k, const Tensor& v) {
  if (q.device() == Device::cuda && !gpu_takes_heads(k.size(3), v.size(3))) return false;
  const auto suits_cudnn = [](const Tensor& x) {
    const Shape aligned{x.offset(), x.size(3), x.strides()[0], x.strides()[1], x.strides()[2]};
    return x.dtype() == DType::bf16 && x.size(1) > 1 &&
           std::ranges::all_of(aligned, [](int64_t elements) { return elements % head_alignment == 0; });
  };
  return q.device() == Device::cpu || (suits_cudnn(q) && suits_cudnn(k) && suits_cudnn(v));
}

}  // namespace quern
