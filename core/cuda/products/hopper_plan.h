// What a Hopper product's blocks are told, and how they share out its tiles.
#pragma once

#include <quern/core/cuda/tensor_map.h>
#include <quern/core/kernels/products.h>

namespace quern::cuda::hopper {

constexpr int tile_rows = 128;
constexpr int tile_columns = 256;

struct Plan {
  CUtensorMap a;
  CUtensorMap b;
  const Fp8Scale* a_scale;  ///< both null unless the factors are FP8
  const Fp8Scale* b_scale;
  const int32_t* starts;
  int groups;
  int m;
  int n;  ///< of one part
  int k;
};

/// Whether the tensor memory accelerator can read both factors, of these dtypes and contiguous along k or not.
bool suits(const Factors<In>& factors, DType a, DType b, bool a_along_k, bool b_along_k);
Plan make_plan(const Factors<In>& factors, int64_t m, int64_t n);

}  // namespace quern::cuda::hopper
