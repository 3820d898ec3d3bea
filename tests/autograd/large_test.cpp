// Tensors of more than 2^32 elements, for which only a large GPU has room.
#include <quern/autograd/experts.h>
#include <quern/autograd/products/precision.h>
#include <quern/autograd/random.h>
#include <quern/autograd/tape.h>

#include "op_case.h"

namespace quern::testing {
namespace {

/// Of the rows of x from `first` on.
using RowWise = std::function<Tensor(const Tensor& x, int64_t first)>;

class LargeTensors : public ::testing::TestWithParam<bool> {
 protected:
  void SetUp() override {
    if (default_device() != Device::cuda) GTEST_SKIP() << "needs --device=cuda";
  }

  Tensor weight(const Shape& shape) {
    Tensor values = cast(randn(shape) * 0.05, DType::bf16);
    const auto index = std::ssize(fp8_.by_storage);
    fp8_.by_storage[values.storage().get()] =
        std::make_shared<Fp8Weight>(Fp8Weight{shape, raw::as_rows(raw::slice(scales_, 0, index, index + 1))});
    return values;
  }

  /// The rows' gradients from `first` on are those that these rows get alone.
  void expect_last_rows_are_right(const Shape& shape, int64_t first, const RowWise& op) {
    const Override economy(current_pass().economy.fp8, GetParam() ? &fp8_ : nullptr);
    const Tensor values = cast(randn(shape), DType::bf16);
    const auto gradient_from = [&](int64_t begin) {
      const Tensor x = variable(slice(values, 0, begin, shape[0]));
      backward(op(x, begin));
      return slice(gradient(x), 0, first - begin, shape[0] - begin);
    };
    gradient_from(first);
    kernels::advance_scales(Tensor::full({1}, 1, DType::i32), scales_);
    fp8_.calibrating = false;
    const Tensor expected = gradient_from(first);
    EXPECT_GT(sum(abs(expected)).item(), 0);
    EXPECT_TRUE(agrees(gradient_from(0), expected, op_tolerance(DType::bf16)));
  }

 private:
  Fp8Weights fp8_;
  Tensor scales_ = default_device() == Device::cuda ? Tensor::zeros({24, roles, 4}) : Tensor();
};

TEST_P(LargeTensors, TheLastRowsOfLogitsAreRight) {
  constexpr int64_t rows = 66'000;
  const Tensor head = weight({65'536, 64});
  const Tensor targets = fixed_ids({rows}, 0, 65'536);
  expect_last_rows_are_right({rows, 64}, rows - 300, [&](const Tensor& x, int64_t first) {
    return linear_cross_entropy(x, head, slice(targets, 0, first, rows), rows);
  });
}

TEST_P(LargeTensors, TheLastRowsOfExpertsAreRight) {
  constexpr int64_t tokens = 530'000;
  ExpertWeights experts;
  for (int expert = 0; expert < 8; ++expert) {
    experts.gate.push_back(weight({64, 1024}));
    experts.up.push_back(weight({64, 1024}));
    experts.down.push_back(weight({1024, 64}));
  }
  expect_last_rows_are_right({tokens, 1024}, tokens - 300, [&](const Tensor& x, int64_t /*first*/) {
    const Shape pairs{x.size(0), 8};
    const Tensor y = expert_mlp(x, expand(arange(8), pairs), Tensor::full(pairs, 0.125), experts);
    return sum(y * y);
  });
}

INSTANTIATE_TEST_SUITE_P(InFp8, LargeTensors, ::testing::Bool());

}  // namespace
}  // namespace quern::testing
