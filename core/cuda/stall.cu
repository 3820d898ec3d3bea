#include <algorithm>

#include <cuda/std/chrono>

#include <quern/core/cuda/pack.cuh>
#include <quern/core/cuda/stall.h>

namespace quern::cuda {
namespace {

using Copy = runtime::Stall::Copy;
/// As many as fit into a kernel's parameters.
using Copies = std::array<Copy, 128>;

template <class Word>
QUERN_DEVICE void copy_words(const Copy& copy) {
  const auto* __restrict__ from = reinterpret_cast<const Word*>(copy.from);
  auto* __restrict__ to = reinterpret_cast<Word*>(copy.to);
  const int64_t count = copy.bytes / static_cast<int64_t>(sizeof(Word));
  const int64_t step = int64_t{gridDim.x} * blockDim.x;
  int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  // Enough in flight that a few multiprocessors keep up with the link, even while memory is busy.
  constexpr int in_flight = 10;
  for (; i + (in_flight - 1) * step < count; i += in_flight * step) {
    std::array<Word, in_flight> words;
#pragma unroll
    for (int w = 0; w < in_flight; ++w) words[w] = from[i + w * step];
#pragma unroll
    for (int w = 0; w < in_flight; ++w) to[i + w * step] = words[w];
  }
  for (; i < count; i += step) to[i] = from[i];
}

__global__ void __launch_bounds__(max_block_size)
    stall_kernel(int64_t nanoseconds, const __grid_constant__ Copies copies, int count) {
  using Clock = ::cuda::std::chrono::system_clock;
  const auto end = Clock::now() + ::cuda::std::chrono::nanoseconds(nanoseconds);
  for (int i = 0; i < count; ++i) {
    const Copy& copy = copies[i];
    if ((reinterpret_cast<uintptr_t>(copy.from) | reinterpret_cast<uintptr_t>(copy.to) | copy.bytes) % sizeof(uint4) ==
        0) {
      copy_words<uint4>(copy);
    } else {
      copy_words<uint8_t>(copy);
    }
  }
  while (threadIdx.x == 0 && Clock::now() < end) __nanosleep(200);
}

}  // namespace

void stall(const runtime::Stall& stall) {
  // A block that takes all of a multiprocessor's shared memory has it to itself.
  const auto all_shared = static_cast<int>(properties().sharedMemPerBlockOptin);
  check(cudaFuncSetAttribute(stall_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, all_shared));
  const int shared = stall.multiprocessors > 0 ? all_shared : 0;
  const int for_copies = stall.copies.empty() ? 1 : properties().multiProcessorCount;
  const int blocks = stall.multiprocessors > 0 ? stall.multiprocessors : for_copies;

  // NCCL's blocks come in clusters too, and so leave no multiprocessor without a partner.
  cudaLaunchAttribute pairs{};
  pairs.id = cudaLaunchAttributeClusterDimension;
  pairs.val.clusterDim = {2, 1, 1};
  const unsigned attributes = properties().clusterLaunch != 0 && blocks % 2 == 0 ? 1 : 0;
  const cudaLaunchConfig_t config{dim3(blocks), dim3(max_block_size), static_cast<size_t>(shared), stream(), &pairs,
                                  attributes};

  Copies copies{};
  const int64_t launches = std::max<int64_t>(ceil_div(std::ssize(stall.copies), std::ssize(copies)), 1);
  const auto nanoseconds = static_cast<int64_t>(1e3 * stall.microseconds) / launches;
  for (int64_t first = 0; first < launches * std::ssize(copies); first += std::ssize(copies)) {
    const auto count = static_cast<int>(std::min(std::ssize(stall.copies) - first, std::ssize(copies)));
    std::copy_n(stall.copies.begin() + first, count, copies.begin());
    check(cudaLaunchKernelEx(&config, stall_kernel, nanoseconds, copies, count));
  }
}

}  // namespace quern::cuda
