#pragma once

#include <cstddef>
#include <memory>

namespace quern::cuda {

/// CUDA holds up the process's other calls while it pins memory, and most of that time goes to page faults. For a
/// large block this takes those first, on threads of its own.
std::shared_ptr<std::byte> pin_host_memory(size_t bytes);

}  // namespace quern::cuda
