#include <quern/autograd/gradcheck.h>
#include <quern/autograd/random.h>
#include <quern/autograd/tape.h>

#include "op_case.h"

namespace quern::testing {
namespace {

Tensors make_inputs(const OpCase& test) {
  Tensors inputs;
  for (const auto& [shape, distribution, lattice] : test.inputs) {
    const int64_t count = shape.numel();
    std::vector<float> steps;
    for (int64_t i = 0; lattice && i < count; ++i) {
      const int64_t step = i * 37 % count - count / 2;
      steps.push_back(distribution.center + static_cast<float>(step) / 8);
    }
    inputs.push_back(lattice ? Tensor::from(steps, shape, Device::cpu)
                             : random_values(shape, inputs.size() + 1, distribution));
  }
  return inputs;
}

enum class Layout : uint8_t { dense, unaligned, strided };

struct Conditions {
  Device device = Device::cpu;
  DType dtype = DType::f32;
  Layout layout = Layout::dense;
  int calls = 1;       ///< a second call's gradients are added to the first's
  bool leaves = true;  ///< or else the inputs are the results of an op
};

/// In stress mode, what lies between and around the elements is NaN.
Tensor place(const Tensor& values, DType dtype, const Conditions& conditions) {
  const Shape& shape = values.shape();
  Shape strides = row_major_strides(shape);
  int64_t span = shape.numel();
  if (conditions.layout == Layout::strided) {
    span = 2;
    for (int dim = 0; dim < shape.rank(); ++dim) strides[dim] = std::exchange(span, span * (shape[dim] + 1));
  }
  const Tensor buffer = Tensor::empty({span + 1}, dtype, conditions.device);
  Tensor view(buffer.storage(), dtype, shape, strides, conditions.layout == Layout::dense ? 0 : 1);
  raw::copy(raw::move_to(values, conditions.device), view);
  return view;
}

/// The output, and then the inputs' gradients if it has any.
Tensors evaluate(const Op& op, const Tensors& values, const Conditions& conditions) {
  set_default_device(conditions.device);
  Tensors leaves;
  Tensors inputs;
  for (const Tensor& value : values) {
    const Tensor leaf = leaves.emplace_back(variable(place(value, conditions.dtype, conditions)));
    inputs.push_back(conditions.leaves ? leaf : expand(leaf, leaf.shape()));
  }
  Tensors outputs;
  for (int call = 0; call < conditions.calls; ++call) {
    set_seed(1);
    outputs.push_back(op(inputs));
  }
  Tensors results{detach(outputs[0])};
  if (!wants_gradient(outputs[0])) return results;
  backward(outputs,
           Tensors(outputs.size(), place(random_values(results[0].shape(), 99), results[0].dtype(), conditions)));
  for (const Tensor& leaf : leaves) results.push_back(gradient(leaf) / conditions.calls);
  return results;
}

void expect_agreement(const Tensors& actual, const Tensors& expected, double tolerance) {
  ASSERT_GE(actual.size(), expected.size());
  EXPECT_TRUE(agrees(actual[0], expected[0], tolerance)) << "in the output";
  for (size_t i = 1; i < expected.size(); ++i) {
    EXPECT_TRUE(agrees(actual[i], expected[i], tolerance)) << "in the gradient of input " << i - 1;
  }
}

Tensor tabulate(const Shape& shape, const Tensors& inputs,
                const std::function<double(const Hosts&, Host::Index)>& element) {
  const Hosts hosts(inputs.begin(), inputs.end());
  const Shape strides = row_major_strides(shape);
  std::vector<float> values;
  for (int64_t i = 0; i < shape.numel(); ++i) {
    Host::Index index{};
    for (int dim = 0; dim < shape.rank(); ++dim) index.at(dim) = i / strides[dim] % shape[dim];
    values.push_back(static_cast<float>(element(hosts, index)));
  }
  return Tensor::from(values, shape);
}

}  // namespace

double Host::broadcast_at(const Index& index, int rank) const {
  int64_t offset = 0;
  for (int dim = 0; dim < shape_.rank(); ++dim) {
    offset = offset * shape_[dim] + (shape_[dim] == 1 ? 0 : index.at(dim + rank - shape_.rank()));
  }
  return values_.at(offset);
}

Op by_element(const Shape& shape, const std::function<double(const Hosts&, Host::Index)>& element) {
  return [=](const Tensors& inputs) { return tabulate(shape, inputs, element); };
}

Op pointwise(const std::function<double(double, double, double)>& function) {
  return [=](const Tensors& inputs) {
    Shape shape;
    for (const Tensor& input : inputs) shape = broadcast("pointwise", shape, input.shape());
    return tabulate(shape, inputs, [&](const Hosts& x, Host::Index index) {
      const auto value = [&](size_t i) { return i < x.size() ? x[i].broadcast_at(index, shape.rank()) : 0; };
      return function(value(0), value(1), value(2));
    });
  };
}

TEST_P(OpTest, MatchesItsReference) {
  if (on_gpu()) GTEST_SKIP() << "the GPU is compared with the CPU";
  const OpCase& test = GetParam();
  const Tensors inputs = make_inputs(test);
  const Tensors actual = evaluate(test.op, inputs, {});
  const Tensors expected = evaluate(test.reference, inputs, {});
  expect_agreement(actual, expected, f32_tolerance);
  EXPECT_EQ(actual.size(), test.gradient == Gradient::none ? 1 : inputs.size() + 1);
  if (test.gradient == Gradient::compared) {
    EXPECT_EQ(expected.size(), actual.size());
  }
  if (test.gradient == Gradient::checked) {
    settings().stress = false;  // its delays would add up over thousands of calls
    EXPECT_NO_THROW(check_gradients(test.op, inputs));
  }
}

TEST_P(OpTest, AgreesWithPlainCpuF32InEveryDtypeAndLayout) {
  const Device device = default_device();
  const Tensors inputs = make_inputs(GetParam());
  const Tensors expected = evaluate(GetParam().op, inputs, {});
  for (const DType dtype : {DType::f32, DType::bf16}) {
    const auto expect_with = [&](const char* what, const Conditions& conditions) {
      SCOPED_TRACE(fmt::format("{} on {}, {}", dtype, device, what));
      expect_agreement(evaluate(GetParam().op, inputs, conditions), expected, op_tolerance(dtype));
    };
    expect_with("dense", {device, dtype});
    expect_with("dense results", {device, dtype, Layout::dense, 1, false});
    expect_with("unaligned, called twice", {device, dtype, Layout::unaligned, 2});
    expect_with("strided results, called twice", {device, dtype, Layout::strided, 2, false});
  }
}

}  // namespace quern::testing
