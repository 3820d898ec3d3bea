#include <quern/core/cuda/products/hopper_plan.h>

namespace quern::cuda::hopper {

bool suits(const Factors<In>& factors, DType a, DType b, bool a_along_k, bool b_along_k) {
  const auto is = [](const In& x, DType dtype, bool along_k) {
    return x.dtype == dtype && (x.strides[-1] == 1) == along_k && can_describe(x);
  };
  return is(factors.a, a, a_along_k) && is(factors.b, b, b_along_k);
}

Plan make_plan(const Factors<In>& factors, int64_t m, int64_t n) {
  const bool scaled = is_fp8(factors.a.dtype);
  return {describe(factors.a),
          describe(factors.b),
          scaled ? factors.a_scale.data<Fp8Scale>() : nullptr,
          scaled ? factors.b_scale.data<Fp8Scale>() : nullptr,
          factors.starts.data<int32_t>(),
          factors.starts ? static_cast<int>(factors.starts.numel() - 1) : 1,
          static_cast<int>(m),
          static_cast<int>(n),
          static_cast<int>(factors.a.shape[1])};
}

}  // namespace quern::cuda::hopper
