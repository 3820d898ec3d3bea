// On Hopper the ops never choose the library's grouped product, so these call it directly.
#include <quern/core/cuda/products/ampere.h>

#include "kernel_rig.h"

namespace quern::testing {
namespace {

void on_cpu(Factors<In> factors, bool accumulate, Out y) {
  y.shape.rank() == 3 ? cpu::product_by_group(factors, accumulate, y) : cpu::product(factors, {}, {}, y);
}

#if QUERN_WITH_CUDA
void in_library(Factors<In> factors, bool accumulate, Out y) {
  require(cuda::ampere::multiply_groups(factors, accumulate, y), "the library declined");
}
#endif

constexpr Kernel multiply_groups{"multiply_groups", on_cpu, QUERN_IF_CUDA(in_library)};

/// More than the 32 that CUTLASS looks through at once. Some are empty, the first and the last among them.
constexpr int32_t groups = 37;
/// Neither is a multiple of a tile's size.
constexpr int64_t wide = 200;
constexpr int64_t narrow = 72;

class GroupedProducts : public StressedTest {
 protected:
  void SetUp() override {
    StressedTest::SetUp();
    if (!on_gpu()) GTEST_SKIP() << "needs --device=cuda";
    for (int32_t group = 0; group < groups; ++group) starts_.push_back(starts_.back() + 128 * (group % 3));
  }

  /// The last of them belong to no group.
  int64_t rows() const { return starts_.back() + 128; }

  /// `make` gives a, b and y. Whatever the product should leave alone keeps its random values.
  void expect_as_on_cpu(bool accumulate, const std::function<Tensors(Rig&)>& make) const {
    const auto run = [&](Device device) {
      Rig rig(device, DType::bf16);
      const Tensors x = make(rig);
      multiply_groups({.a = x[0], .b = x[1], .starts = Tensor::from_ints(starts_, {groups + 1}, device)}, accumulate,
                      x[2]);
      const Tensor y = raw::move_to(raw::clone(x[2]), Device::cpu);
      EXPECT_TRUE(rig.guards_are_intact());
      return y;
    };
    const Tensor expected = run(Device::cpu);
    EXPECT_TRUE(agrees(run(Device::cuda), expected, tolerance_of(expected.dtype())));
  }

  /// With a gap after each matrix.
  static Tensor stack(Rig& rig, int64_t height, int64_t width, DType dtype) {
    return raw::slice(rig.input({groups, height + 3, width}, {.dtype = dtype}), 1, 0, height);
  }

 private:
  std::vector<int32_t> starts_{0};
};

TEST_F(GroupedProducts, RowsByRows) {
  expect_as_on_cpu(false, [&](Rig& rig) {
    return Tensors{rig.input({rows(), narrow}, {.padding = 8}), stack(rig, wide, narrow, DType::bf16),
                   rig.input({rows(), wide})};
  });
}

TEST_F(GroupedProducts, RowsByColumns) {
  expect_as_on_cpu(false, [&](Rig& rig) {
    return Tensors{rig.input({rows(), wide}), raw::transpose(stack(rig, wide, narrow, DType::bf16)),
                   rig.input({rows(), narrow})};
  });
}

TEST_F(GroupedProducts, ByGroupSetsOrAddsEvenForEmptyGroups) {
  for (const bool accumulate : {false, true}) {
    expect_as_on_cpu(accumulate, [&](Rig& rig) {
      return Tensors{raw::transpose(rig.input({rows(), wide})),
                     raw::transpose(rig.input({rows(), narrow}, {.padding = 8})), stack(rig, wide, narrow, DType::f32)};
    });
  }
}

TEST_F(GroupedProducts, DeclinesRowsThatAreNotAligned) {
  const auto misaligned = [&](Rig& rig) {
    return Tensors{rig.input({rows(), narrow}, {.padding = 1}), stack(rig, wide, narrow, DType::bf16),
                   rig.input({rows(), wide})};
  };
  EXPECT_TRUE(fails_with("the library declined", [&] { expect_as_on_cpu(false, misaligned); }));
}

}  // namespace
}  // namespace quern::testing
