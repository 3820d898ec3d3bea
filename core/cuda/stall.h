#pragma once

namespace quern::cuda {

/// Keeps the current launch's stream busy for that long, and that many multiprocessors full.
void stall(double microseconds, int multiprocessors);

}  // namespace quern::cuda
