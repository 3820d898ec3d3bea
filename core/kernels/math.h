// The transcendental functions on the hot path, in the form that is fastest on each backend.
#pragma once

#include <cmath>

#include <quern/core/portable.h>

namespace quern::math {

QUERN_PORTABLE float exp(float x) {
#ifdef __CUDA_ARCH__
  return __expf(x);
#else
  return expf(x);
#endif
}

QUERN_PORTABLE float sigmoid(float x) {
#ifdef __CUDA_ARCH__
  return __fdividef(1, 1 + exp(-x));
#else
  return 1 / (1 + exp(-x));
#endif
}

}  // namespace quern::math
