// The products that have a kernel of their own on Hopper. Each returns false, having launched nothing, if this GPU or
// these dtypes, layouts or alignments have none.
#pragma once

#include <quern/core/kernels/products.h>

namespace quern::cuda {

struct ActivateArguments;
struct BackwardArguments;

namespace hopper {

bool product(const Factors<In>& factors, const Out& y);
bool product_by_group(const Factors<In>& factors, bool accumulate, const Out& y);
bool activate(Unit unit, const Factors<In>& factors, int64_t rows, const ActivateArguments& arguments);
bool activate_backward(Unit unit, const Factors<In>& factors, int64_t rows, const BackwardArguments& arguments);
bool head_loss(const In& x, const In& weight, const In& targets, const Out& losses, const Out& gradient,
               const Out& scales);

}  // namespace hopper
}  // namespace quern::cuda
