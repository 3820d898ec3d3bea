// Products of operands, summed in fp32: a's `rows` times the transpose of b's, times the inverses of their scales.
// Matrices are row-major or column-major; FP8 ones are row-major, and may be larger than the result needs.
//
// With `starts`, group g has the rows from starts[g] up to starts[g + 1], which only the device reads. They are
// multiples of `group_alignment`, and a group may be empty. Rows of no group are neither read nor written.
#pragma once

#include <array>

#include <quern/core/kernels/functors.h>
#include <quern/core/kernels/operand.h>

namespace quern {

/// On a GPU, a tile of rows then belongs to one group.
constexpr int64_t group_alignment(Device device) { return device == Device::cuda ? 128 : 4; }

template <class T>
struct Factors {
  using Member = T;

  T a;  ///< [m, k]
  T b;  ///< [n, k]; or with `starts`, [groups, n, k] at any spacing
  T a_scale;
  T b_scale;
  T starts;

  template <class F>
  auto map(F function) const {
    return Factors<decltype(function(a))>{function(a), function(b), function(a_scale), function(b_scale),
                                          function(starts)};
  }
};

/// y[m, n] = the product, plus a bias and an addend as for `matmul`. With `starts` there is neither.
QUERN_KERNEL(product, Factors<In> factors, In bias, In addend, Out y)
/// Here the groups divide k, and b is [n, k]: y[g] = the product over group g, plus its old value if `accumulate`.
/// y[groups, m, n] is f32, and holds dense row-major matrices at any spacing.
QUERN_KERNEL(product_by_group, Factors<In> factors, bool accumulate, Out y)

/// The nonlinearity of a feed-forward layer. A row of its input, `hidden`, has one or two parts side by side.
enum class Unit : uint8_t { swiglu, gelu_tanh };

struct SwigluUnit {
  static constexpr int parts = 2;
  using Parts = std::array<float, parts>;

  QUERN_PORTABLE static float value(Parts x) { return fn::Silu{}(x[0]) * x[1]; }
  QUERN_PORTABLE static Parts slopes(Parts x) { return {fn::Silu::slope(x[0]) * x[1], fn::Silu{}(x[0])}; }
};

struct GeluUnit {
  static constexpr int parts = 1;
  using Parts = std::array<float, parts>;

  QUERN_PORTABLE static float value(Parts x) { return fn::GeluTanh{}(x[0]); }
  QUERN_PORTABLE static Parts slopes(Parts x) { return {fn::GeluTanh::slope(x[0])}; }
};

template <class F>
auto with_unit(Unit unit, F function) {
  return unit == Unit::swiglu ? function(SwigluUnit{}) : function(GeluUnit{});
}

constexpr int64_t parts_of(Unit unit) { return unit == Unit::swiglu ? SwigluUnit::parts : GeluUnit::parts; }

// In these two, a GELU may have a bias, and a SwiGLU `weights`: an f32 for each row, which multiplies its value. Only
// a SwiGLU has groups. All but the factors is contiguous. Without b, a is the product itself.

/// hidden = the product plus the bias, and y = the unit of that. `hidden` is absent if b is.
QUERN_KERNEL(activate, Unit unit, Factors<In> factors, In bias, In weights, Out hidden, Operand<Out> y)
/// The product is y's gradient. From it come the gradients of `hidden`, which dhidden's rows may overwrite, and of a
/// GELU's bias or a SwiGLU's weights, f32 and optional. y is found again, so that forward need not keep it.
QUERN_KERNEL(activate_backward, Unit unit, Factors<In> factors, In weights, In hidden, Operand<Out> dhidden,
             Operand<Out> y, Out dbias, Out dweights)

}  // namespace quern
