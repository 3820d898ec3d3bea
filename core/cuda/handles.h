// Handles from the CUDA runtime.
#pragma once

#include <memory>

#include <quern/core/cuda/context.h>
#include <quern/core/error.h>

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

/// Found through the runtime, because a binary that links the driver does not start without one.
template <class Function>
Function driver_function(const char* name) {
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault));
  require(function != nullptr, "CUDA: the driver lacks {}", name);
  return reinterpret_cast<Function>(function);
}

}  // namespace quern::cuda
