// Matrices as Hopper's tensor memory accelerator reads them: in slabs of 64 lines of 128 bytes, swizzled.
#pragma once

#include <cuda.h>

#include <quern/core/view.h>

namespace quern::cuda::hopper {

constexpr int slab = 64;
constexpr int depth_bytes = 128;
constexpr int slab_bytes = slab * depth_bytes;

/// Both take a matrix or a stack of them, row-major or column-major. What lies outside it reads as zero.
bool can_describe(const In& x);
CUtensorMap describe(const In& x);

}  // namespace quern::cuda::hopper
