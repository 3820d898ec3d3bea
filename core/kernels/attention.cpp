#include <algorithm>

#include <quern/core/kernels/attention.h>

namespace quern {

bool has_fused_attention(const Tensor& q, const Tensor& k, const Tensor& v) {
#if QUERN_WITH_CUDA
  if (q.device() == Device::cuda && !cuda::takes_heads(k.size(3), v.size(3))) return false;
#endif
  const auto suits_cudnn = [](const Tensor& x) {
    const Shape aligned{x.offset(), x.size(3), x.strides()[0], x.strides()[1], x.strides()[2]};
    return x.dtype() == DType::bf16 && x.size(1) > 1 &&
           std::ranges::all_of(aligned, [](int64_t elements) { return elements % 8 == 0; });
  };
  return q.device() == Device::cpu || (suits_cudnn(q) && suits_cudnn(k) && suits_cudnn(v));
}

}  // namespace quern
