// No dropout mask is stored: backward draws it again. The residual is added in the same pass.
#include <quern/core/cuda/attention/seed.h>
#include <quern/core/cuda/pack.cuh>
#include <quern/core/kernels/random.h>

namespace quern::cuda {
namespace {

constexpr int mask_block = 8;

__global__ void sample_kernel(Distribution distribution, uint64_t key, int64_t offset, const uint32_t* step, float* y,
                              int64_t count) {
  const int64_t i = thread_index();
  if (i < count) y[i] = distribution.sample(key, offset + i, step != nullptr ? *step : 0);
}

/// The factors from `position` on. Unless that starts a block of the mask, they straddle two.
QUERN_DEVICE Floats<mask_block> mask_factors(const DropoutMask& mask, int64_t position, uint32_t step) {
  Floats<mask_block> factors;
  const RandomBits bits = mask.block(position, step);
  for (int i = 0; i < mask_block; ++i) factors[i] = mask.factor(bits, i);

  const auto shift = static_cast<int>(position % mask_block);
  if (shift == 0) return factors;
  const RandomBits next = mask.block(position + mask_block, step);
#pragma unroll
  for (int lane = 0; lane < mask_block - 1; ++lane) {
    if (lane >= shift) continue;
    for (int i = 0; i < mask_block - 1; ++i) factors[i] = factors[i + 1];
    factors.back() = mask.factor(next, lane);
  }
  return factors;
}

template <class T>
__global__ void dropout_kernel(DropoutMask mask, const int32_t* step, const T* input, const T* residual, T* y,
                               int64_t count) {
  const int64_t first = thread_index() * mask_block;
  const uint32_t now = step ? *step : 0;
  const auto x = load<T, mask_block>(input + first, count - first);
  const auto addend = load<T, mask_block>(residual + first, residual ? count - first : 0);
  const auto factors = mask_factors(mask, mask.offset + first, now);
  store(y + first, count - first, make_pack<T, mask_block>([&](int i) { return x[i] * factors[i] + addend[i]; }));
}

/// Everything goes into the seed, because masks at nearby cuDNN offsets may overlap.
__global__ void attention_seed_kernel(DropoutMask mask, const int32_t* step, AttentionSeed* result) {
  const RandomBits bits = philox(mask.key, mask.offset, step ? *step : 0);
  *result = {uint64_t{bits[0]} << 32U | bits[1], 0};
}

}  // namespace

void sample(Distribution distribution, uint64_t key, int64_t offset, In step, Out y) {
  sample_kernel<<<blocks_for(y.numel()), block_size, 0, stream()>>>(distribution, key, offset, step.data<uint32_t>(),
                                                                    y.data<float>(), y.numel());
}

void dropout(DropoutMask mask, In step, In x, In addend, Out y) {
  with_float_type(x.dtype, [&]<class T>(T) {
    dropout_kernel<<<blocks_for(y.numel(), block_size * mask_block), block_size, 0, stream()>>>(
        mask, step.data<int32_t>(), x.data<T>(), addend.data<T>(), y.data<T>(), y.numel());
  });
}

AttentionSeed* make_attention_seed(const DropoutMask& mask, const In& step) {
  auto* result = scratch<AttentionSeed>(1);
  attention_seed_kernel<<<1, 1, 0, stream()>>>(mask, step.data<int32_t>(), result);
  return result;
}

}  // namespace quern::cuda
