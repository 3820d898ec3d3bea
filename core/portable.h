// For maths that both backends compile.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define QUERN_PORTABLE __host__ __device__ __forceinline__
#else
#define QUERN_PORTABLE inline
#endif

namespace quern {

QUERN_PORTABLE constexpr int64_t ceil_div(int64_t n, int64_t divisor) { return (n + divisor - 1) / divisor; }
QUERN_PORTABLE constexpr int64_t round_up(int64_t n, int64_t multiple) { return ceil_div(n, multiple) * multiple; }

}  // namespace quern
