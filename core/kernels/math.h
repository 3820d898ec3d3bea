// The transcendental functions on the hot path, in the form that is fastest on each backend.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <numbers>

#include <quern/core/portable.h>

namespace quern::math {

#ifdef __CUDACC__
/// exp2f without its care for denormal results, which more than doubles the instructions.
__device__ __forceinline__ float exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
#endif

QUERN_PORTABLE float exp(float x) {
#ifdef __CUDA_ARCH__
  return exp2(x * std::numbers::log2e_v<float>);
#else
  // exp x = 2^n exp r, with |r| <= ln 2 / 2. Free of branches and calls, so that loops over it vectorise.
  // Results under 2e-38 become 0. The comparisons let a NaN through.
  x = x < -87.3F ? -87.3F : x;
  x = x > 89 ? 89 : x;
  constexpr float rounder = 0x1.8p23F;  // adding it leaves the nearest integer in the low bits
  const float shifted = x * std::numbers::log2e_v<float> + rounder;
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
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(1 + exp(-x)));
  return x;
#else
  return 1 / (1 + exp(-x));
#endif
}

/// The standard normal distribution function.
QUERN_PORTABLE float normal_cdf(float x) {
#ifdef __CUDA_ARCH__
  return 0.5F * (1 + erff(x * 0.70710678F));
#else
  // Abramowitz and Stegun's 7.1.26, which vectorises where erff does not. The absolute error is under 4e-7.
  const float t = 1 / (1 + 0.3275911F * 0.70710678F * fabsf(x));
  const float series = 0.254829592F + t * (-0.284496736F + t * (1.421413741F + t * (-1.453152027F + t * 1.061405429F)));
  const float tail = 0.5F * t * series * exp(-0.5F * x * x);
  return x < 0 ? tail : 1 - tail;
#endif
}

}  // namespace quern::math
