#pragma once

namespace quern::runtime {

/// Whether this thread is in a callback of `Tensor::when_ready`, or runs the CPU's kernels. Its stream waits for that,
/// so it may wait for nothing.
inline thread_local bool in_callback = false;

}  // namespace quern::runtime
