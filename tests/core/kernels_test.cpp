// What must hold for every kernel. The CPU's f32 result, which other tests pin to references, is the standard.
#include "kernel_rig.h"

namespace quern::testing {
namespace {

class Kernels : public StressedTest, public ::testing::WithParamInterface<KernelCase> {
 protected:
  static Tensors run(Device device, DType dtype, int64_t shift = 0) {
    Rig rig(device, dtype, shift);
    Tensors results = GetParam().run(rig);
    for (Tensor& result : results) result = raw::move_to(raw::clone(result), Device::cpu);
    EXPECT_TRUE(rig.guards_are_intact());
    return results;
  }

  static void expect_agreement(const Tensors& actual, const Tensors& expected, double factor = 1) {
    for (size_t i = 0; i < expected.size(); ++i) {
      EXPECT_TRUE(agrees(actual[i], expected[i], factor * tolerance_of(actual[i].dtype()))) << "result " << i;
    }
  }

  static void expect_same_bits(const Tensors& actual, const Tensors& expected) {
    for (size_t i = 0; i < expected.size(); ++i)
      EXPECT_TRUE(actual[i].bytes() == expected[i].bytes()) << "result " << i;
  }
};

TEST_P(Kernels, CpuBitsDependOnNeitherThreadsNorAlignment) {
  if (on_gpu()) GTEST_SKIP() << "about the CPU alone";
  if (settings().cpu_threads == 1) GTEST_SKIP() << "OpenMP is switched off";
  settings().cpu_threads = 1;
  const Tensors serial = run(Device::cpu, DType::f32);
  settings().cpu_threads = 3;
  expect_same_bits(run(Device::cpu, DType::f32, 3), serial);
}

TEST_P(Kernels, CpuBf16IsF32Rounded) {
  if (on_gpu()) GTEST_SKIP() << "about the CPU alone";
  expect_agreement(run(Device::cpu, DType::bf16, 1), run(Device::cpu, DType::f32), 0.5);
}

TEST_P(Kernels, GpuAgreesWithCpu) {
  if (!on_gpu()) GTEST_SKIP() << "needs --device=cuda";
  const Tensors expected = run(Device::cpu, DType::f32);
  for (const DType dtype : {DType::f32, DType::bf16}) {
    for (const int64_t shift : {0, 1}) {
      if (GetParam().cudnn && (dtype != DType::bf16 || shift != 0)) continue;
      SCOPED_TRACE(fmt::format("{}, {} elements past alignment", dtype, shift));
      expect_agreement(run(Device::cuda, dtype, shift), expected, GetParam().cudnn ? 2 : 1);
    }
  }
}

TEST_P(Kernels, DeterministicGpuRepeatsItsBits) {
  if (!on_gpu()) GTEST_SKIP() << "needs --device=cuda";
  settings().deterministic = true;
  const Tensors first = run(Device::cuda, DType::bf16);
  expect_agreement(first, run(Device::cpu, DType::f32), GetParam().cudnn ? 2 : 1);
  expect_same_bits(run(Device::cuda, DType::bf16), first);
}

INSTANTIATE_TEST_SUITE_P(, Kernels, ::testing::ValuesIn(kernel_cases()),
                         [](const auto& test) { return test.param.name; });

}  // namespace
}  // namespace quern::testing
