// Tensors and gradients without any module: an op with a backward of its own, checked, and then used in a fit.
#include <quern/autograd/function.h>
#include <quern/autograd/gradcheck.h>
#include <quern/autograd/ops.h>
#include <quern/autograd/random.h>
#include <quern/autograd/tape.h>

using namespace quern;

namespace {

/// It keeps one tensor for backward, where the tape would keep one for each op in it.
Tensor softplus(const Tensor& x) {
  const Tensor y = log(1 + exp(detach(x)));
  return record("softplus", {x}, y, [x = Saved(x)](const Tensor& dy, Slots dx) { dx[0]->add(dy * sigmoid(*x)); });
}

}  // namespace

int main() {
  check_gradients([](const Tensors& inputs) { return softplus(inputs[0]); }, {randn({5, 7})});

  const Tensor x = randn({256, 3});
  const Tensor y = softplus(matmul(x, randn({3, 1})));
  Tensor weights = randn({3, 1});
  float error = 0;
  for (int step = 0; step < 300; ++step) {
    const Tensor w = variable(weights);
    const Tensor loss = mean(pow(softplus(matmul(x, w)) - y, 2));
    backward(loss);
    weights = weights - gradient(w);
    error = loss.item();
  }
  fmt::print("mean squared error {:.1e}\n", error);
  return error < 1e-6 ? 0 : 1;
}
