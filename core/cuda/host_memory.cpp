#include <thread>
#include <vector>

#include <sys/mman.h>

#include <quern/core/cuda/handles.h>
#include <quern/core/cuda/host_memory.h>
#include <quern/core/error.h>

namespace quern::cuda {

std::shared_ptr<std::byte> pin_host_memory(size_t bytes) {
  constexpr size_t large = size_t{1} << 26U;
  if (bytes < large) return make_pinned<std::byte>(bytes);

  void* mapping = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  require(mapping != MAP_FAILED, "the system refused {} bytes", bytes);
  std::shared_ptr<std::byte> memory(static_cast<std::byte*>(mapping), [bytes](std::byte* at) { munmap(at, bytes); });
  madvise(mapping, bytes, MADV_HUGEPAGE);
  {
    constexpr size_t threads = 4;
    constexpr size_t page = 4096;
    std::vector<std::jthread> touchers;
    touchers.reserve(threads);
    for (size_t i = 0; i < threads; ++i) {
      touchers.emplace_back([&, i] {
        for (size_t at = bytes / threads * i; at < bytes / threads * (i + 1); at += page) memory.get()[at] = {};
      });
    }
  }
  // Some systems refuse to pin this much at once. Copies then still work, but slowly, and the host waits for them.
  if (cudaHostRegister(mapping, bytes, cudaHostRegisterDefault) != cudaSuccess) {
    cudaGetLastError();
    return memory;
  }
  return {memory.get(), [memory](std::byte* at) { cudaHostUnregister(at); }};
}

}  // namespace quern::cuda
