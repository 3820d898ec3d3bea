// Every op of ops.h, against plain loops in double.
#include <algorithm>
#include <cmath>
#include <numbers>

#include "op_case.h"

namespace quern::testing {
namespace {

using X = const Tensors&;
using H = const Hosts&;
using I = Host::Index;
using Scalar = std::function<double(double)>;

const Input any{{3, 5, 7}};
const Input positive{{3, 5, 7}, {.center = 1.5F, .spread = 1, .normal = false}};
const Input distinct{{3, 5, 7}, {.center = 1.F / 16}, true};
const Input distinct_row{{7}, {}, true};

OpCase unary(const char* name, const Input& input, const std::function<Tensor(Tensor)>& op, const Scalar& reference) {
  return {
      name, {input}, [=](X x) { return op(x[0]); }, pointwise([=](double a, double, double) { return reference(a); })};
}

/// For a formula that means the same on tensors and on doubles.
OpCase formula(const char* name, const Input& input, auto function) { return unary(name, input, function, function); }

OpCase binary(const char* name, const Input& a, const Input& b, auto op, auto reference,
              Gradient gradient = Gradient::checked) {
  return {name,
          {a, b},
          [=](X x) { return op(x[0], x[1]); },
          pointwise([=](double p, double q, double) { return reference(p, q); }),
          gradient};
}

double logistic(double x) { return 1 / (1 + std::exp(-x)); }

std::vector<OpCase> elementwise_cases() {
  using std::abs, std::cos, std::exp, std::log, std::pow, std::sin, std::sqrt, std::tanh;
  const Input column{{5, 1}, positive.distribution};
  const Input outer{{3, 1, 7}};
  return {
      binary("add", any, any, std::plus(), std::plus()),
      binary("add_broadcast", outer, column, std::plus(), std::plus()),
      binary("subtract", column, outer, std::minus(), std::minus()),
      binary("multiply", any, any, std::multiplies(), std::multiplies()),
      binary("multiply_broadcast", outer, column, std::multiplies(), std::multiplies()),
      binary("multiply_scalars", {}, {}, std::multiplies(), std::multiplies()),
      binary("divide", any, positive, std::divides(), std::divides()),
      binary("divide_broadcast", outer, column, std::divides(), std::divides()),
      binary("maximum", distinct, distinct_row, maximum, std::ranges::max),
      binary("minimum", distinct_row, distinct, minimum, std::ranges::min),
      binary("less", distinct, distinct_row, less, std::less(), Gradient::none),
      binary("equal", {{9, 1}, {}, true}, distinct_row, equal, std::equal_to(), Gradient::none),
      formula("negate", any, [](const auto& x) { return -x; }),
      formula("numbers_on_the_right", any, [](const auto& x) { return ((x + 0.5) * 3 - 0.25) / 4; }),
      formula("numbers_on_the_left", any, [](const auto& x) { return 0.5 + 3 * (0.25 - x); }),
      formula("reciprocal", positive, [](const auto& x) { return 3 / x; }),
      formula("one_input_twice", any, [](const auto& x) { return x * x; }),
      formula("pow", positive, [](const auto& x) { return pow(x, 1.7); }),
      formula("pow_of_negatives", any, [](const auto& x) { return pow(x, 3.0); }),
      formula("abs", distinct, [](const auto& x) { return abs(x); }),
      formula("exp", any, [](const auto& x) { return exp(x); }),
      formula("log", positive, [](const auto& x) { return log(x); }),
      formula("sqrt", positive, [](const auto& x) { return sqrt(x); }),
      formula("sin", any, [](const auto& x) { return sin(x); }),
      formula("cos", any, [](const auto& x) { return cos(x); }),
      formula("tanh", any, [](const auto& x) { return tanh(x); }),
      unary("sigmoid", distinct, sigmoid, logistic),
      unary("silu", distinct, silu, [](double x) { return x * logistic(x); }),
      unary("gelu", distinct, gelu, [](double x) { return x * std::erfc(-x / std::numbers::sqrt2) / 2; }),
      unary("gelu_tanh", distinct, gelu_tanh,
            [](double x) { return x / 2 * (1 + tanh(sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x))); }),
      unary("relu", distinct, relu, [](double x) { return std::max(x, 0.0); }),
      unary(
          "clamp", distinct, [](const Tensor& x) { return clamp(x, -1, 2); },
          [](double x) { return std::clamp(x, -1.0, 2.0); }),
      {"where",
       {outer, column},
       [](X x) { return where(fixed_ids({5, 7}, -1, 2), x[0], x[1]); },
       [](X x) {
         return pointwise([](double c, double a, double b) { return c != 0 ? a : b; })(
             {fixed_ids({5, 7}, -1, 2), x[0], x[1]});
       }},
      {"cast_to_bf16",
       {any},
       [](X x) { return cast(x[0], DType::bf16); },
       [](X x) { return x[0]; },
       Gradient::compared},
      {"cast_to_i32",
       {distinct},
       [](X x) { return cast(x[0], DType::i32); },
       pointwise([](double x, double, double) { return std::trunc(x); }),
       Gradient::none},
      {"mixed_dtypes",
       {any, column},
       [](X x) { return cast(x[0], DType::f32) * x[1]; },
       pointwise([](double a, double b, double) { return a * b; })},
  };
}

/// The position in dimension 1 of the largest of sign * x.
int64_t best(const Host& x, int64_t i, int64_t k, double sign) {
  int64_t found = 0;
  for (int64_t j = 1; j < 5; ++j) found = sign * x(i, j, k) > sign * x(i, found, k) ? j : found;
  return found;
}

std::vector<OpCase> reduction_cases() {
  const auto over_j = [](H x, int64_t i, int64_t k) { return add_up(5, [&](int64_t j) { return x[0](i, j, k); }); };
  const auto total = [=](H x) { return add_up(21, [&](int64_t n) { return over_j(x, n / 7, n % 7); }); };
  const auto exps_j = [](H x, int64_t i, int64_t k) {
    return add_up(5, [&](int64_t j) { return std::exp(x[0](i, j, k)); });
  };
  const auto exps_k = [](H x, I i) { return add_up(7, [&](int64_t k) { return std::exp(x[0](i[0], i[1], k)); }); };
  const auto own = [](H x, I i) { return x[0](i[0], i[1], i[2]); };
  return {
      {"sum_all", {any}, [](X x) { return sum(x[0]); }, by_element({}, [=](H x, I) { return total(x); })},
      {"mean_all", {any}, [](X x) { return mean(x[0]); }, by_element({}, [=](H x, I) { return total(x) / 105; })},
      {"sum",
       {any},
       [](X x) { return sum(x[0], 1); },
       by_element({3, 7}, [=](H x, I i) { return over_j(x, i[0], i[1]); })},
      {"sum_last_kept",
       {any},
       [](X x) { return sum(x[0], -1, true); },
       by_element({3, 5, 1}, [](H x, I i) { return add_up(7, [&](int64_t k) { return x[0](i[0], i[1], k); }); })},
      {"mean",
       {any},
       [](X x) { return mean(x[0], -2, true); },
       by_element({3, 1, 7}, [=](H x, I i) { return over_j(x, i[0], i[2]) / 5; })},
      {"sum_to",
       {any},
       [](X x) { return sum_to(x[0], {5, 1}); },
       by_element({5, 1}, [](H x, I i) { return add_up(21, [&](int64_t n) { return x[0](n / 7, i[0], n % 7); }); })},
      {"max",
       {distinct},
       [](X x) { return max(x[0], 1); },
       by_element({3, 7}, [](H x, I i) { return x[0](i[0], best(x[0], i[0], i[1], 1), i[1]); })},
      {"min",
       {distinct},
       [](X x) { return min(x[0], 1, true); },
       by_element({3, 1, 7}, [](H x, I i) { return x[0](i[0], best(x[0], i[0], i[2], -1), i[2]); })},
      {"argmax",
       {distinct},
       [](X x) { return argmax(x[0], 1); },
       by_element({3, 7}, [](H x, I i) { return static_cast<double>(best(x[0], i[0], i[1], 1)); }),
       Gradient::none},
      {"logsumexp",
       {any},
       [](X x) { return logsumexp(x[0], 1); },
       by_element({3, 7}, [=](H x, I i) { return std::log(exps_j(x, i[0], i[1])); })},
      {"softmax",
       {any},
       [](X x) { return softmax(x[0]); },
       by_element(any.shape, [=](H x, I i) { return std::exp(own(x, i)) / exps_k(x, i); })},
      {"softmax_inner",
       {any},
       [](X x) { return softmax(x[0], 1); },
       by_element(any.shape, [=](H x, I i) { return std::exp(own(x, i)) / exps_j(x, i[0], i[2]); })},
      {"log_softmax",
       {any},
       [](X x) { return log_softmax(x[0]); },
       by_element(any.shape, [=](H x, I i) { return own(x, i) - std::log(exps_k(x, i)); })},
  };
}

OpCase product(const char* name, const Shape& a, const Shape& b, const Shape& result) {
  const int rank = result.rank();
  const auto element = [=](H x, I i) {
    return add_up(a[-1], [&](int64_t k) {
      I left = i;
      I right = i;
      left[rank - 1] = right[rank - 2] = k;
      return x[0].broadcast_at(left, rank) * x[1].broadcast_at(right, rank);
    });
  };
  return {name, {{a}, {b}}, [](X x) { return matmul(x[0], x[1]); }, by_element(result, element)};
}

std::vector<OpCase> matmul_cases() {
  return {
      product("matrices", {5, 7}, {7, 3}, {5, 3}),
      product("row_by_column", {1, 7}, {7, 1}, {1, 1}),
      product("column_by_row", {5, 1}, {1, 3}, {5, 3}),
      product("stacks", {3, 5, 7}, {3, 7, 2}, {3, 5, 2}),
      product("stack_by_matrix", {2, 3, 5, 7}, {7, 3}, {2, 3, 5, 3}),
      product("matrix_by_stack", {5, 7}, {3, 7, 2}, {3, 5, 2}),
      product("broadcast_stacks", {2, 1, 5, 7}, {3, 7, 2}, {2, 3, 5, 2}),
      {"transposed",
       {{{7, 5}}, {{3, 7}}},
       [](X x) { return matmul(transpose(x[0]), transpose(x[1])); },
       by_element({5, 3},
                  [](H x, I i) { return add_up(7, [&](int64_t k) { return x[0](k, i[0]) * x[1](i[1], k); }); })},
  };
}

/// For an op that only moves elements: `source` says where each of the result's comes from.
OpCase moves(const char* name, const std::function<Tensor(Tensor)>& op, const Shape& result,
             const std::function<I(I)>& source) {
  return {name, {any}, [=](X x) { return op(x[0]); }, by_element(result, [=](H x, I i) {
            return x[0].broadcast_at(source(i), 3);
          })};
}

std::vector<OpCase> shape_cases() {
  using T = const Tensor&;
  const auto id = [](const Shape& shape, int32_t limit, I i) {
    return static_cast<int64_t>(Host(fixed_ids(shape, 0, limit))(i[0], i[1], i[2]));
  };
  return {
      moves(
          "reshape", [](T x) { return reshape(x, {-1, 7}); }, {15, 7}, [](I i) { return I{i[0] / 5, i[0] % 5, i[1]}; }),
      moves(
          "unsqueeze", [](T x) { return unsqueeze(x, -2); }, {3, 5, 1, 7}, [](I i) { return I{i[0], i[1], i[3]}; }),
      moves(
          "squeeze", [](T x) { return squeeze(slice(x, 1, 2, 3), 1); }, {3, 7}, [](I i) { return I{i[0], 2, i[1]}; }),
      moves(
          "transpose", [](T x) { return transpose(x, 0, -1); }, {7, 5, 3}, [](I i) { return I{i[2], i[1], i[0]}; }),
      moves(
          "permute", [](T x) { return permute(x, {2, 0, 1}); }, {7, 3, 5}, [](I i) { return I{i[1], i[2], i[0]}; }),
      moves(
          "expand", [](T x) { return expand(slice(x, 1, 0, 1), {2, 3, 4, 7}); }, {2, 3, 4, 7},
          [](I i) { return I{i[1], 0, i[3]}; }),
      moves(
          "slice", [](T x) { return slice(x, -1, 1, 6); }, {3, 5, 5}, [](I i) { return I{i[0], i[1], i[2] + 1}; }),
      moves(
          "take_rows", [](T x) { return take_rows(x, transpose(fixed_ids({2, 4}, 0, 3))); }, {4, 2, 5, 7},
          [=](I i) { return I{id({2, 4}, 3, {i[1], i[0]}), i[2], i[3]}; }),
      moves(
          "gather", [](T x) { return gather(x, -1, fixed_ids({3, 5, 9}, 0, 7)); }, {3, 5, 9},
          [=](I i) { return I{i[0], i[1], id({3, 5, 9}, 7, i)}; }),
      moves(
          "gather_first", [](T x) { return gather(x, 0, fixed_ids({2, 5, 7}, 0, 3)); }, {2, 5, 7},
          [=](I i) { return I{id({2, 5, 7}, 3, i), i[1], i[2]}; }),
      {"split_with_unused_parts",
       {any},
       [](X x) {
         const Tensors parts = split(x[0], 1, {2, 0, 1, 2});
         return parts[0] * parts[3];
       },
       by_element({3, 2, 7}, [](H x, I i) { return x[0](i[0], i[1], i[2]) * x[0](i[0], i[1] + 3, i[2]); })},
      {"concat",
       {any, {{3, 2, 7}}},
       [](X x) { return concat(x, -2); },
       by_element({3, 7, 7}, [](H x, I i) { return i[1] < 5 ? x[0](i[0], i[1], i[2]) : x[1](i[0], i[1] - 5, i[2]); })},
      {"stack",
       {any, any},
       [](X x) { return stack(x, -1); },
       by_element({3, 5, 7, 2}, [](H x, I i) { return x[i[3]](i[0], i[1], i[2]); })},
      {"arange",
       {},
       [](X) { return arange(1031); },
       by_element({1031}, [](H, I i) { return static_cast<double>(i[0]); }),
       Gradient::none},
  };
}

INSTANTIATE_TEST_SUITE_P(Elementwise, OpTest, ::testing::ValuesIn(elementwise_cases()), OpTest::name);
INSTANTIATE_TEST_SUITE_P(Reductions, OpTest, ::testing::ValuesIn(reduction_cases()), OpTest::name);
INSTANTIATE_TEST_SUITE_P(Matmul, OpTest, ::testing::ValuesIn(matmul_cases()), OpTest::name);
INSTANTIATE_TEST_SUITE_P(Shapes, OpTest, ::testing::ValuesIn(shape_cases()), OpTest::name);

}  // namespace
}  // namespace quern::testing
