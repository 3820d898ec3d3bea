#pragma once

#include <functional>
#include <string>
#include <vector>

#include <quern/core/tensor.h>

namespace quern::benchmarks {

/// A launch with its operands in place, and the least that it has to do.
struct Work {
  std::function<void()> launch;
  Tensors moved;  ///< each is read or written once; one that is both stands twice
  double operations = 0;
  DType dtype = DType::f32;  ///< of the operations
};

struct Case {
  std::string name;
  std::function<Work()> prepare;
};

/// What `train` computes in on the default device.
DType plain_dtype();
/// That, and FP8 if the device has it.
std::vector<DType> product_dtypes();
/// These set the rates.
Work large_copy();
Work large_product(DType dtype);

/// On a GPU, at the shapes of a microbatch of each of the workloads. On the CPU, at small ones.
std::vector<Case> all_cases();

}  // namespace quern::benchmarks
