#include <array>
#include <numeric>
#include <utility>

#include <quern/core/cpu/floats.h>
#include <quern/core/cpu/parallel.h>
#include <quern/core/cpu/strided.h>
#include <quern/core/kernels/elementwise.h>

namespace quern::cpu {
namespace {

using Sources = std::array<const float*, max_inputs>;

/// Calls `loop(sources, target, count)` on contiguous floats. Runs that are anything else pass through a buffer.
void for_each_float_run(std::initializer_list<In> inputs, const Out& output,
                        const std::function<void(const Sources&, float*, int64_t)>& loop) {
  for_each_run(inputs, output, [&](std::span<const InRun> runs, const OutRun& result, int64_t count) {
    std::array<std::array<float, max_run>, max_inputs + 1> buffers;
    const auto buffer = [&](size_t i) { return reinterpret_cast<std::byte*>(buffers[i].data()); };
    Sources sources{};
    for (size_t i = 0; i < runs.size(); ++i) {
      if (!runs[i].is_plain()) convert(runs[i], {buffer(i)}, count);
      sources[i] = reinterpret_cast<const float*>(runs[i].is_plain() ? runs[i].bytes : buffer(i));
    }
    loop(sources, reinterpret_cast<float*>(result.is_plain() ? result.bytes : buffer(max_inputs)), count);
    if (!result.is_plain()) convert({buffer(max_inputs)}, result, count);
  });
}

template <class F, size_t... Input>
void apply(F function, Sources sources, float* target, int64_t count, std::index_sequence<Input...> /*inputs*/) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) target[i] = function(sources[Input][i]...);
}

template <class F, class... Inputs>
void map(F function, const Out& output, const Inputs&... inputs) {
  for_each_float_run({inputs...}, output, [function](const Sources& sources, float* target, int64_t count) {
    apply(function, sources, target, count, std::index_sequence_for<Inputs...>());
  });
}

}  // namespace

void unary(fn::Unary op, In x, Out y) {
  std::visit([&](auto function) { map(function, y, x); }, op);
}

void unary_backward(fn::Unary op, In x, In dy, Out dx) {
  std::visit([&]<class F>(F function) { map(fn::Chain<F>{function}, dx, x, dy); }, op);
}

void binary(fn::Binary op, In a, In b, Out y) {
  std::visit([&](auto function) { map(function, y, a, b); }, op);
}

void ternary(fn::Ternary op, In a, In b, In c, Out y) {
  std::visit([&](auto function) { map(function, y, a, b, c); }, op);
}

void copy(In x, Out y) {
  for_each_run({x}, y, [](std::span<const InRun> from, const OutRun& to, int64_t n) { convert(from[0], to, n); });
}

void fill(double value, Out y) {
  const auto real = static_cast<float>(value);
  const int32_t whole = y.dtype == DType::i32 ? static_cast<int32_t>(value) : 0;
  const InRun source = y.dtype == DType::i32 ? InRun{reinterpret_cast<const std::byte*>(&whole), DType::i32, 0}
                                             : InRun{reinterpret_cast<const std::byte*>(&real), DType::f32, 0};
  for_each_run({}, y, [&](std::span<const InRun> /*inputs*/, const OutRun& to, int64_t n) { convert(source, to, n); });
}

void iota(Out y) { std::iota(y.data<int32_t>(), y.data<int32_t>() + y.numel(), 0); }

}  // namespace quern::cpu
