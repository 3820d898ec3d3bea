// The transcendental functions on the hot path, in the form that is fastest on each backend.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

#include <quern/core/portable.h>

namespace quern::math {

QUERN_PORTABLE float exp(float x) {
#ifdef __CUDA_ARCH__
  return __expf(x);
#else
  // exp x = 2^n exp r, with |r| <= ln 2 / 2. Free of branches and calls, so that loops over it vectorise.
  // Results under 2e-38 become 0. The comparisons let a NaN through.
  x = x < -87.3F ? -87.3F : x;
  x = x > 89 ? 89 : x;
  constexpr float rounder = 0x1.8p23F;  // adding it leaves the nearest integer in the low bits
  const float shifted = x * 1.44269504F + rounder;
  const float n = shifted - rounder;
  const float r = (x - n * 0x1.62ep-1F) - n * 3.19461849e-5F;  // ln 2 in two parts; the first product is exact
  const float r2 = r * r;
  const float tail = (1.F / 24 + r * (1.F / 120)) + r2 * (1.F / 720 + r * (1.F / 5040));
  const float series = 1 + (r + r2 * ((0.5F + r * (1.F / 6)) + r2 * tail));
  // 2^(n - 1), because 2^128 is not a float.
  return 2 * series * std::bit_cast<float>((std::bit_cast<uint32_t>(shifted) + 126U) << 23U);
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
