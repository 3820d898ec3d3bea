#pragma once

#include <quern/core/cuda/pack.cuh>

namespace quern::cuda {

/// Whether `index` is in [0, limit). If not, the host will hear of it, or of another bad index of the same launch.
QUERN_DEVICE bool check_index(int64_t index, int64_t limit, IndexFault* fault) {
  if (index >= 0 && index < limit) return true;
  *fault = {index, limit};
  return false;
}

}  // namespace quern::cuda
