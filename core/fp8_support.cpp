#include <quern/build_options.h>
#include <quern/core/fp8_support.h>
#include <quern/core/runtime/counting.h>
#include <quern/core/runtime/runtime.h>

namespace quern {

bool has_fp8(Device device) {
  runtime::Runtime::of(device);  // a GPU's properties are read when it starts
#if QUERN_WITH_CUDA
  if (device == Device::cuda && !runtime::gpu_only_counts()) return cuda::has_fp8();
#endif
  return true;
}

}  // namespace quern
