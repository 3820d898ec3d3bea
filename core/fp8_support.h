#pragma once

#include <quern/core/device.h>

namespace quern {

/// The CPU emulates FP8 products. A GPU has them from compute capability 8.9 on.
bool has_fp8(Device device);

namespace cuda {
bool has_fp8();
}  // namespace cuda

}  // namespace quern
