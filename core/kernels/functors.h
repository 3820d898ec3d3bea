// Elementwise maths, written once for both backends. A differentiable functor gives its derivative as `slope`.
#pragma once

#include <cmath>
#include <variant>

#include <quern/core/kernels/math.h>

namespace quern::fn {

struct Affine {
  float scale = 1;
  float shift = 0;
  QUERN_PORTABLE float operator()(float x) const { return scale * x + shift; }
  QUERN_PORTABLE float slope(float /*x*/) const { return scale; }
};

struct Power {
  float exponent = 1;
  QUERN_PORTABLE float operator()(float x) const { return powf(x, exponent); }
  QUERN_PORTABLE float slope(float x) const { return exponent == 0 ? 0 : exponent * powf(x, exponent - 1); }
};

struct Clamp {
  float low = 0;
  float high = 0;
  QUERN_PORTABLE float operator()(float x) const {
    const float floored = x < low ? low : x;  // not fmaxf, which would hide a NaN
    return floored > high ? high : floored;
  }
  QUERN_PORTABLE float slope(float x) const { return x > low && x < high ? 1 : 0; }
};

struct Abs {
  QUERN_PORTABLE float operator()(float x) const { return fabsf(x); }
  QUERN_PORTABLE static float slope(float x) { return x == 0 ? 0 : copysignf(1, x); }
};

struct Exp {
  QUERN_PORTABLE float operator()(float x) const { return math::exp(x); }
  QUERN_PORTABLE static float slope(float x) { return math::exp(x); }
};

struct Log {
  QUERN_PORTABLE float operator()(float x) const { return logf(x); }
  QUERN_PORTABLE static float slope(float x) { return 1 / x; }
};

struct Sqrt {
  QUERN_PORTABLE float operator()(float x) const { return sqrtf(x); }
  QUERN_PORTABLE static float slope(float x) { return 0.5F / sqrtf(x); }
};

struct Sin {
  QUERN_PORTABLE float operator()(float x) const { return sinf(x); }
  QUERN_PORTABLE static float slope(float x) { return cosf(x); }
};

struct Cos {
  QUERN_PORTABLE float operator()(float x) const { return cosf(x); }
  QUERN_PORTABLE static float slope(float x) { return -sinf(x); }
};

struct Tanh {
  QUERN_PORTABLE float operator()(float x) const { return tanhf(x); }
  QUERN_PORTABLE static float slope(float x) { return 1 - tanhf(x) * tanhf(x); }
};

struct Sigmoid {
  QUERN_PORTABLE float operator()(float x) const { return math::sigmoid(x); }
  QUERN_PORTABLE static float slope(float x) { return math::sigmoid(x) * (1 - math::sigmoid(x)); }
};

struct Silu {
  QUERN_PORTABLE float operator()(float x) const { return x * math::sigmoid(x); }
  QUERN_PORTABLE static float slope(float x) {
    const float s = math::sigmoid(x);
    return s * (1 + x * (1 - s));
  }
};

struct Gelu {
  QUERN_PORTABLE float operator()(float x) const { return x * math::normal_cdf(x); }
  QUERN_PORTABLE static float slope(float x) {
    return math::normal_cdf(x) + x * 0.39894228F * math::exp(-0.5F * x * x);
  }
};

/// GPT-2's approximation, written with (1 + tanh u) / 2 = sigmoid 2u.
struct GeluTanh {
  static constexpr float linear = 2 * 0.79788456F;
  static constexpr float cubic = linear * 0.044715F;
  QUERN_PORTABLE static float gate(float x) { return math::sigmoid(x * (linear + cubic * (x * x))); }
  QUERN_PORTABLE float operator()(float x) const { return x * gate(x); }
  QUERN_PORTABLE static float slope(float x) {
    const float s = gate(x);
    return s + x * s * (1 - s) * (linear + 3 * cubic * (x * x));
  }
};

struct Add {
  QUERN_PORTABLE float operator()(float a, float b) const { return a + b; }
};

struct Subtract {
  QUERN_PORTABLE float operator()(float a, float b) const { return a - b; }
};

struct Multiply {
  QUERN_PORTABLE float operator()(float a, float b) const { return a * b; }
};

struct Divide {
  QUERN_PORTABLE float operator()(float a, float b) const { return a / b; }
};

struct Less {
  QUERN_PORTABLE float operator()(float a, float b) const { return a < b ? 1 : 0; }
};

struct Equal {
  QUERN_PORTABLE float operator()(float a, float b) const { return a == b ? 1 : 0; }
};

struct Select {
  QUERN_PORTABLE float operator()(float condition, float a, float b) const { return condition != 0 ? a : b; }
};

struct MultiplyAdd {
  QUERN_PORTABLE float operator()(float a, float b, float c) const { return a * b + c; }
};

/// The chain rule through a unary functor.
template <class F>
struct Chain {
  F function;
  QUERN_PORTABLE float operator()(float x, float dy) const { return dy * function.slope(x); }
};

using Unary = std::variant<Affine, Power, Clamp, Abs, Exp, Log, Sqrt, Sin, Cos, Tanh, Sigmoid, Silu, Gelu, GeluTanh>;
using Binary = std::variant<Add, Subtract, Multiply, Divide, Less, Equal>;
using Ternary = std::variant<Select, MultiplyAdd>;

}  // namespace quern::fn
