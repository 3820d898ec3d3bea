// Loops whose results depend on their sizes alone: not on the number of threads, nor on the alignment of the data.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <limits>
#include <span>

namespace quern::cpu {

/// About the number of elements that repays handing them to another thread.
constexpr int64_t chunk_cost = 16384;

/// Calls `body(begin, end)` on chunks of [0, count), at most `chunk_cost` long. `cost` is the number of elements that
/// one item touches. The chunks are the same for any number of threads.
void parallel_for(int64_t count, int64_t cost, const std::function<void(int64_t, int64_t)>& body);

/// Like `parallel_for`, but `body(begin, end, partial)` also adds to a row like `total`, which is set to their sum.
void parallel_sum(int64_t count, int64_t cost, std::span<float> total,
                  const std::function<void(int64_t, int64_t, float*)>& body);

constexpr int lanes = 16;

/// Combines term(0) ... term(count - 1). The lanes are spelt out so that the compiler has no say in the order.
template <class Term, class Combine>
float fold(int64_t count, float identity, Term term, Combine combine) {
  std::array<float, lanes> partial{};
  partial.fill(identity);
  int64_t i = 0;
  for (; i + lanes <= count; i += lanes) {
#pragma omp simd
    for (int lane = 0; lane < lanes; ++lane) partial[lane] = combine(partial[lane], term(i + lane));
  }
  float rest = identity;
  for (; i < count; ++i) rest = combine(rest, term(i));
#pragma GCC unroll 4
  for (int half = lanes / 2; half > 0; half /= 2) {
    for (int lane = 0; lane < half; ++lane) partial[lane] = combine(partial[lane], partial[lane + half]);
  }
  return combine(partial[0], rest);
}

template <class Term>
float sum_of(int64_t count, Term term) {
  return fold(count, 0, term, std::plus<>());
}

inline float dot(const float* a, const float* b, int64_t count) {
  return sum_of(count, [=](int64_t i) { return a[i] * b[i]; });
}

/// Ignores NaN.
inline float largest(const float* x, int64_t count) {
  return fold(
      count, -std::numeric_limits<float>::infinity(), [=](int64_t i) { return x[i]; },
      [](float a, float b) { return b > a ? b : a; });
}

inline void add_to(float* total, const float* x, int64_t count) {
  for (int64_t i = 0; i < count; ++i) total[i] += x[i];
}

}  // namespace quern::cpu
