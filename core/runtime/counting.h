// A stand-in for an H100 that has no memory and runs nothing, so that the allocator's counts are all that remains.
#pragma once

#include <memory>

#include <quern/core/runtime/backend.h>

namespace quern::runtime {

/// It is never full, and whatever is read from it is zero.
std::unique_ptr<Backend> make_counting_backend();

/// Makes it this process's Device::cuda, also in a build without CUDA. Call it before the first CUDA tensor is made.
void use_counting_gpu();
bool gpu_only_counts();

}  // namespace quern::runtime
