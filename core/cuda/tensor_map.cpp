#include <array>

#include <quern/core/cuda/handles.h>
#include <quern/core/cuda/tensor_map.h>

namespace quern::cuda::hopper {
namespace {

/// A stack whose last dimension is the contiguous one.
In as_stored(const In& x) { return x.strides[-1] == 1 ? x.stacked() : x.stacked().transposed(); }

}  // namespace

bool can_describe(const In& x) {
  const In stored = as_stored(x);
  const auto bits = reinterpret_cast<uintptr_t>(x.bytes) | (stored.strides[0] | stored.strides[1]) * size_of(x.dtype);
  return properties().major == 9 && stored.strides[2] == 1 && stored.strides[1] > 0 && bits % 16 == 0;
}

CUtensorMap describe(const In& x) {
  static const auto encode = driver_function<decltype(&cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  const In stored = as_stored(x);
  const auto bytes = static_cast<cuuint32_t>(size_of(x.dtype));
  const auto as_size = [](int64_t count) { return static_cast<cuuint64_t>(count); };
  const std::array sizes{as_size(stored.shape[2]), as_size(stored.shape[1]), as_size(stored.shape[0])};
  const std::array strides{
      as_size(stored.strides[1] * bytes),
      as_size(stored.shape[0] > 1 ? stored.strides[0] : stored.strides[1] * stored.shape[1]) * bytes};
  const std::array<cuuint32_t, 3> box{depth_bytes / bytes, slab, 1};
  const std::array<cuuint32_t, 3> steps{1, 1, 1};
  CUtensorMap map{};
  const CUresult result = encode(&map, bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 3,
                                 const_cast<std::byte*>(x.bytes), sizes.data(), strides.data(), box.data(),
                                 steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                 CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  require(result == CUDA_SUCCESS, "CUDA cannot describe {} {} to the tensor memory accelerator: error {}", x.dtype,
          x.shape, static_cast<int>(result));
  return map;
}

}  // namespace quern::cuda::hopper
