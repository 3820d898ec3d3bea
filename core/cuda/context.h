// What a CUDA kernel's launcher may ask of the backend. All of it is valid only inside a launch.
#pragma once

#include <cstddef>
#include <cstdint>
#include <source_location>

#include <cuda_runtime_api.h>

namespace quern::cuda {

/// Throws if a CUDA call failed. The backend itself checks for a failed `<<<>>>` after every launch.
void check(cudaError_t status, std::source_location where = std::source_location::current());

/// The stream of the launch in progress.
cudaStream_t stream();
bool stream_is_capturing();
const cudaDeviceProp& properties();
/// How many a matrix product should plan for: all but those that collectives are expected to hold. Its `work` is its
/// multiplications times the bytes of an element.
int multiprocessors_for(double work);

/// Uninitialised memory, 256-byte aligned, that is the launch's own until its work is done.
std::byte* scratch_bytes(int64_t bytes);
template <class T>
T* scratch(int64_t count) {
  return reinterpret_cast<T*>(scratch_bytes(count * static_cast<int64_t>(sizeof(T))));
}

/// Where a kernel reports an index out of range. The host throws when it next reads a tensor or synchronizes.
struct IndexFault {
  int64_t index = 0;
  int64_t limit = 0;  ///< 0 while there is no fault
};
IndexFault* index_fault(const char* op);

}  // namespace quern::cuda
