#include <algorithm>

#include <cuda/std/chrono>

#include <quern/core/cuda/context.h>
#include <quern/core/cuda/stall.h>

namespace quern::cuda {
namespace {

__global__ void stall_kernel(int64_t nanoseconds) {
  using Clock = ::cuda::std::chrono::system_clock;
  const auto end = Clock::now() + ::cuda::std::chrono::nanoseconds(nanoseconds);
  while (Clock::now() < end) __nanosleep(200);
}

}  // namespace

void stall(double microseconds, int multiprocessors) {
  // A block that takes all of a multiprocessor's shared memory has it to itself.
  const auto all_shared = static_cast<int>(properties().sharedMemPerBlockOptin);
  check(cudaFuncSetAttribute(stall_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, all_shared));
  const int shared = multiprocessors > 0 ? all_shared : 0;
  stall_kernel<<<std::max(multiprocessors, 1), 1, shared, stream()>>>(static_cast<int64_t>(1e3 * microseconds));
}

}  // namespace quern::cuda
