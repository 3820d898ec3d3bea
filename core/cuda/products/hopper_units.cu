// Each unit has a kernel for its weights as models keep them: [out, in] with SwiGLU, and [in, out] with GPT-2's GELU.
#include <quern/core/cuda/products/hopper.h>
#include <quern/core/cuda/products/hopper_swept.cuh>
#include <quern/core/cuda/products/units.cuh>

namespace quern::cuda::hopper {
namespace {

template <class U, bool forward>
using Bf16Weights = std::conditional_t<std::is_same_v<U, SwigluUnit> == forward, Bf16Rows, Bf16Columns>;

}  // namespace

bool activate(Unit unit, const Factors<In>& factors, int64_t rows, const ActivateArguments& arguments) {
  return with_unit(unit, [&]<class U>(U) {
    const auto run = [&]<class A, class B, class Code>(A, B, Code) {
      return multiply<A, B>(factors, rows, arguments.width, Swept<Activate<U, WholeRuns, Code>>{{arguments}});
    };
    return run(Bf16Rows{}, Bf16Weights<U, true>{}, BFloat16{}) || run(E4m3Rows{}, E4m3Rows{}, E4m3{});
  });
}

bool activate_backward(Unit unit, const Factors<In>& factors, int64_t rows, const BackwardArguments& arguments) {
  return with_unit(unit, [&]<class U>(U) {
    const auto run = [&]<class A, class B, class Code, class GradientCode>(A, B, Code, GradientCode) {
      return multiply<A, B>(factors, rows, arguments.width,
                            Swept<ActivateBackward<U, WholeRuns, Code, GradientCode>>{{arguments}});
    };
    return run(Bf16Rows{}, Bf16Weights<U, false>{}, BFloat16{}, BFloat16{}) ||
           run(E5m2Rows{}, E4m3Rows{}, E4m3{}, E5m2{});
  });
}

}  // namespace quern::cuda::hopper
