// Owners for the CUDA runtime's handles.
#pragma once

#include <memory>

#include <quern/core/cuda/context.h>

namespace quern::cuda {

using Event = std::shared_ptr<CUevent_st>;

inline Event make_event(unsigned flags = cudaEventDisableTiming) {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, flags));
  return {event, cudaEventDestroy};
}

/// Host memory that the GPU can copy to and from, and address, without the host's help.
template <class T>
std::shared_ptr<T> make_pinned(size_t count) {
  void* memory = nullptr;
  check(cudaHostAlloc(&memory, count * sizeof(T), cudaHostAllocMapped));
  return {static_cast<T*>(memory), cudaFreeHost};
}

}  // namespace quern::cuda
