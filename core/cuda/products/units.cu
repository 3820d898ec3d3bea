// On Hopper a unit runs inside its product, whose result then never crosses memory twice. Elsewhere it follows it.
#include <quern/core/cuda/products/hopper.h>
#include <quern/core/cuda/products/units.cuh>
#include <quern/core/cuda/reduce.cuh>

namespace quern::cuda {
namespace {

/// `used_rows` is absent, or the end of the last group.
template <class Sweep>
__global__ void __launch_bounds__(Patch::threads)
    sweep_kernel(const __grid_constant__ Sweep sweep, const typename Sweep::T* product, int64_t rows,
                 const int32_t* used_rows) {
  const Patch patch = own_patch(used_rows ? *used_rows : rows, sweep.width);
  // All at first, since the sweep may write where they lie.
  std::array<typename Sweep::Access::Run, Patch::size * Sweep::parts> runs;
#pragma unroll
  for (int i = 0; i < Patch::size * Sweep::parts; ++i)
    runs[i] = Sweep::Access::read(product + (patch.row * Sweep::parts + i) * sweep.width + patch.column,
                                  patch.count(i / Sweep::parts));
  sweep(patch, [&](int r, int part) { return runs[r * Sweep::parts + part]; });
}

template <class Sweep>
void run(const Sweep& sweep, const In& product, const In& starts) {
  const int32_t* used_rows = starts ? starts.data<int32_t>() + starts.numel() - 1 : nullptr;
  sweep_kernel<<<strips_in(product.shape[0], sweep.width), Patch::threads, 0, stream()>>>(
      sweep, product.data<typename Sweep::T>(), product.shape[0], used_rows);
}

/// Calls `function` with the runs, and with the codes of values and of gradients.
template <class F>
void with_types(const In& x, int64_t width, bool aligned, bool fp8, F function) {
  const bool whole = has_whole_runs(x) && width % Patch::size == 0 && aligned;
  require(whole || !fp8, "FP8 on a GPU needs aligned bf16 rows, not {} {}", x.dtype, x.shape);
  if (fp8) return function(WholeRuns{}, E4m3{}, E5m2{});
  if (whole) return function(WholeRuns{}, BFloat16{}, BFloat16{});
  with_float_type(x.dtype, [&]<class T>(T) { function(Runs<T, false>{}, T{}, T{}); });
}

}  // namespace

void activate(Unit unit, Factors<In> factors, In bias, In weights, Out hidden, Operand<Out> y) {
  const In source = factors.b ? as_input(hidden) : factors.a;
  const int64_t width = source.shape[1] / parts_of(unit);
  const bool fusable =
      factors.b && has_whole_runs(hidden) && width % Patch::size == 0 && (!bias || has_whole_runs(bias));
  if (fusable && hopper::activate(unit, factors, source.shape[0],
                                  {width, bias.bytes, weights.data<float>(), hidden.bytes, Target(y)}))
    return;

  if (factors.b) product(factors, bias, {}, hidden);
  const ActivateArguments arguments{width, nullptr, weights.data<float>(), nullptr, Target(y)};
  with_unit(unit, [&]<class U>(U) {
    with_types(source, width, true, is_fp8(y.rows.dtype), [&]<class R, class Code>(R, Code, auto) {
      run(Activate<U, R, Code>{arguments}, source, factors.starts);
    });
  });
}

void activate_backward(Unit unit, Factors<In> factors, In weights, In hidden, Operand<Out> dhidden, Operand<Out> y,
                       Out dbias, Out dweights) {
  const int64_t rows = hidden.shape[0];
  const int64_t width = hidden.shape[1] / parts_of(unit);
  const int64_t warps_down = ceil_div(rows, Patch::warp_rows);
  const int64_t strips_across = ceil_div(width, Patch::strip_columns);
  const BackwardArguments arguments{width,
                                    weights.data<float>(),
                                    hidden.bytes,
                                    Target(dhidden),
                                    Target(y),
                                    dbias ? scratch<float>(warps_down * width) : nullptr,
                                    dweights ? scratch<float>(strips_across * rows) : nullptr,
                                    rows};
  const bool fusable = factors.b && has_whole_runs(hidden) && width % Patch::size == 0;
  if (!fusable || !hopper::activate_backward(unit, factors, rows, arguments)) {
    In dy = factors.a;
    if (factors.b) {
      std::byte* room =
          y.rows && !is_fp8(y.rows.dtype) ? y.rows.bytes : scratch_bytes(rows * width * size_of(hidden.dtype));
      const Out result{room, hidden.dtype, {rows, width}, {width, 1}};
      product(factors, {}, {}, result);
      dy = as_input(result);
    }
    with_unit(unit, [&]<class U>(U) {
      with_types(hidden, width, has_whole_runs(dy), is_fp8(factors.a.dtype),
                 [&]<class R, class Code, class GradientCode>(R, Code, GradientCode) {
                   run(ActivateBackward<U, R, Code, GradientCode>{arguments}, dy, factors.starts);
                 });
    });
  }
  if (dbias) sum_partials(arguments.bias_partials, warps_down, dbias);
  if (dweights) sum_partials(arguments.weight_partials, strips_across, dweights);
}

}  // namespace quern::cuda
