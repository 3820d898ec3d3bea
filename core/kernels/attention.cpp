#include <algorithm>

#include <quern/core/kernels/attention.h>
#include <quern/core/runtime/counting.h>

namespace quern {
namespace {

bool gpu_takes_heads(int64_t key, int64_t value) {
#if QUERN_WITH_CUDA
  if (!runtime::gpu_only_counts()) return cuda::takes_heads(key, value);
#endif
  // The counting GPU answers as an H100 does.
  return (key <= 128 && value <= 128) || (key == 192 && value == 128) || (key == 256 && value == 256);
}

}  // namespace

bool has_fused_attention(const Tensor& q, const Tensor& k, const Tensor& v) {
  if (q.device() == Device::cuda && !gpu_takes_heads(k.size(3), v.size(3))) return false;
  const auto suits_cudnn = [](const Tensor& x) {
    const Shape aligned{x.offset(), x.size(3), x.strides()[0], x.strides()[1], x.strides()[2]};
    return x.dtype() == DType::bf16 && x.size(1) > 1 &&
           std::ranges::all_of(aligned, [](int64_t elements) { return elements % 8 == 0; });
  };
  return q.device() == Device::cpu || (suits_cudnn(q) && suits_cudnn(k) && suits_cudnn(v));
}

}  // namespace quern
