#pragma once

namespace quern::testing {

/// Starts GoogleTest and applies our own flags: --device=cpu|cuda, --threads=N, --stress and --exact-allocations.
void apply_flags(int argc, char** argv);

}  // namespace quern::testing
