#pragma once

#include <quern/core/runtime/backend.h>

namespace quern::cuda {

/// On the current launch's stream.
void stall(const runtime::Stall& stall);

}  // namespace quern::cuda
