#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <type_traits>

#include <quern/core/cpu/parallel.h>
#include <quern/core/cpu/strided.h>
#include <quern/core/portable.h>

namespace quern::cpu {
namespace {

struct Dimension {
  int64_t size = 1;
  std::array<int64_t, max_inputs + 1> strides{};  ///< the output's, then the inputs'
};

/// Innermost first. Dimensions that every operand walks as one are merged.
struct Layout {
  std::array<Dimension, Shape::max_rank> dims;
  int rank = 0;
};

Layout collapse(std::initializer_list<In> inputs, const Out& output) {
  Layout layout;
  for (int dim = output.shape.rank() - 1; dim >= 0; --dim) {
    Dimension next{.size = output.shape[dim], .strides = {output.strides[dim]}};
    if (next.size == 1) continue;
    std::ranges::transform(inputs, next.strides.begin() + 1, [&](const In& input) { return input.strides[dim]; });
    Dimension& last = layout.dims[std::max(layout.rank - 1, 0)];
    const auto continues = [&](int64_t outer, int64_t inner) { return outer == inner * last.size; };
    if (layout.rank > 0 && std::ranges::equal(next.strides, last.strides, continues)) {
      last.size *= next.size;
    } else {
      layout.dims[layout.rank++] = next;
    }
  }
  return layout;
}

template <class To, class From>
To converted(From value) {
  if constexpr (std::is_same_v<To, From>) {
    return value;
  } else if constexpr (std::is_same_v<To, int32_t>) {
    // Saturates as the GPU does; a bare cast is undefined out of range.
    using Limits = std::numeric_limits<int32_t>;
    const double wide = static_cast<float>(value);
    return std::isnan(wide) ? 0 : static_cast<int32_t>(std::clamp<double>(wide, Limits::min(), Limits::max()));
  } else {
    return static_cast<To>(static_cast<float>(value));
  }
}

template <class From, class To>
void convert_elements(const From* from, int64_t from_stride, To* to, int64_t to_stride, int64_t count) {
  if (to_stride == 1 && from_stride == 1) {
    for (int64_t i = 0; i < count; ++i) to[i] = converted<To>(from[i]);
  } else if (to_stride == 1 && from_stride == 0) {
    std::fill_n(to, count, converted<To>(*from));
  } else {
    for (int64_t i = 0; i < count; ++i) to[i * to_stride] = converted<To>(from[i * from_stride]);
  }
}

template <class Byte, class Body>
void with_elements(const Run<Byte>& run, Body body) {
  const auto call = [&]<class T>(T) { body(reinterpret_cast<View<Byte>::template Pointer<T>>(run.bytes)); };
  if (run.dtype == DType::f32) {
    call(float{});
  } else if (run.dtype == DType::bf16) {
    call(BFloat16{});
  } else {
    call(int32_t{});
  }
}

}  // namespace

void for_each_run(std::initializer_list<In> inputs, const Out& output,
                  const std::function<void(std::span<const InRun>, const OutRun&, int64_t)>& body) {
  const Layout layout = collapse(inputs, output);
  const Dimension& inner = layout.dims[0];
  const int64_t runs_per_row = ceil_div(inner.size, max_run);
  const int64_t runs = output.numel() / inner.size * runs_per_row;
  parallel_for(runs, std::min(inner.size, max_run), [&](int64_t begin, int64_t end) {
    for (int64_t run = begin; run < end; ++run) {
      const int64_t first = run % runs_per_row * max_run;
      std::array<int64_t, max_inputs + 1> offsets{};
      const auto advance = [&](const Dimension& dim, int64_t steps) {
        for (size_t i = 0; i < offsets.size(); ++i) offsets[i] += steps * dim.strides[i];
      };
      advance(inner, first);
      int64_t row = run / runs_per_row;
      for (int dim = 1; dim < layout.rank; ++dim) {
        advance(layout.dims[dim], row % layout.dims[dim].size);
        row /= layout.dims[dim].size;
      }

      const auto run_of = [&]<class Byte>(const View<Byte>& view, size_t operand) {
        return Run<Byte>{view.bytes + offsets[operand] * size_of(view.dtype), view.dtype, inner.strides[operand]};
      };
      std::array<InRun, max_inputs> sources;
      for (size_t i = 0; i < inputs.size(); ++i) sources[i] = run_of(inputs.begin()[i], i + 1);
      body({sources.data(), inputs.size()}, run_of(output, 0), std::min(max_run, inner.size - first));
    }
  });
}

void convert(const InRun& from, const OutRun& to, int64_t count) {
  with_elements(from, [&](const auto* source) {
    with_elements(to, [&](auto* target) { convert_elements(source, from.stride, target, to.stride, count); });
  });
}

}  // namespace quern::cpu
