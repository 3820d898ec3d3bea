#include <quern/core/cuda/context.h>
#include <quern/core/cuda/gemm.h>
#include <quern/core/cuda/products/ampere.h>
#include <quern/core/cuda/products/groups.h>
#include <quern/core/cuda/products/hopper.h>
#include <quern/core/kernels/matmul.h>

namespace quern::cuda {
namespace {

void multiply_groups(const Factors<In>& factors, bool accumulate, const Out& y) {
  if (!ampere::multiply_groups(factors, accumulate, y)) multiply_groups_portably(factors, accumulate, y);
}

}  // namespace

void product(Factors<In> factors, In bias, In addend, Out y) {
  if (factors.starts) {
    if (!hopper::product(factors, y)) multiply_groups(factors, false, y);
    return;
  }
  const In a = factors.a.slice(0, 0, y.shape[0]).stacked();
  const In b = factors.b.slice(0, 0, y.shape[1]).stacked().transposed();
  if (!is_fp8(a.dtype)) return matmul(a, b, bias, addend.stacked(), y.stacked());
  Gemm{a, b, bias, addend.stacked(), y.stacked(), factors.a_scale, factors.b_scale}.run(
      scratch_bytes(Gemm::workspace_bytes));
}

void product_by_group(Factors<In> factors, bool accumulate, Out y) {
  if (!hopper::product_by_group(factors, accumulate, y)) multiply_groups(factors, accumulate, y);
}

}  // namespace quern::cuda
