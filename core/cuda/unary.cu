// Backward finds each slope again from x, so no derivative is stored.
#include <quern/core/cuda/map.cuh>
#include <quern/core/kernels/elementwise.h>

namespace quern::cuda {

void unary(fn::Unary op, In x, Out y) {
  std::visit([&](auto function) { map(function, y, x); }, op);
}

void unary_backward(fn::Unary op, In x, In dy, Out dx) {
  std::visit([&]<class F>(F function) { map(fn::Chain<F>{function}, dx, x, dy); }, op);
}

}  // namespace quern::cuda
