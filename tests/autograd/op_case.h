// One table entry tests an op: its values, its gradient, views, accumulation, bf16 and the GPU.
#pragma once

#include <array>
#include <functional>
#include <ostream>
#include <string>
#include <vector>

#include <quern/autograd/fused.h>

#include "numerics.h"

namespace quern::testing {

using Op = std::function<Tensor(const Tensors&)>;

struct Input {
  Shape shape;
  Distribution distribution{.spread = 1};
  /// Not random, but shuffled steps of 1/8 from the center, which keep finite differences away from kinks and ties.
  bool lattice = false;
};

enum class Gradient : uint8_t {
  checked,   ///< by finite differences
  compared,  ///< too large or too coarse for those, so only against the reference's
  none,
};

struct OpCase {
  std::string name;
  std::vector<Input> inputs;
  Op op;
  Op reference;  ///< if it is composed of ops, its gradients count too
  Gradient gradient = Gradient::checked;
};

inline std::ostream& operator<<(std::ostream& out, const OpCase& test) { return out << test.name; }

class OpTest : public StressedTest, public ::testing::WithParamInterface<OpCase> {
 public:
  static std::string name(const ::testing::TestParamInfo<OpCase>& test) { return test.param.name; }
};

/// An op and its backward round to bf16 several times in a row, and later steps amplify the first roundings.
constexpr double op_tolerance(DType dtype) { return dtype == DType::bf16 ? 2 * bf16_tolerance : f32_tolerance; }

/// A tensor's values, for references in plain loops.
class Host {
 public:
  using Index = std::array<int64_t, 4>;

  explicit Host(const Tensor& x) : shape_(x.shape()), values_(x.values()) {}

  double operator()(int64_t i = 0, int64_t j = 0, int64_t k = 0, int64_t l = 0) const {
    return broadcast_at({i, j, k, l}, shape_.rank());
  }
  /// At a position in the shape of `rank` dimensions to which this tensor is broadcast.
  double broadcast_at(const Index& index, int rank) const;

 private:
  Shape shape_;
  std::vector<float> values_;
};

using Hosts = std::vector<Host>;

/// A reference that gives each element of the result from its position.
Op by_element(const Shape& shape, const std::function<double(const Hosts&, Host::Index)>& element);
/// A reference that broadcasts up to three inputs.
Op pointwise(const std::function<double(double, double, double)>& function);

inline double add_up(int64_t count, const std::function<double(int64_t)>& term) {
  double total = 0;
  for (int64_t i = 0; i < count; ++i) total += term(i);
  return total;
}

}  // namespace quern::testing
