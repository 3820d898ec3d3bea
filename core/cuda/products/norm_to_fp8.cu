// A norm that also writes both FP8 copies, so that its result is not read again. A block takes as many rows as fill
// the transposed copy's sectors. It finds their statistics row by row, and then meets them in the cache, in patches.
#include <quern/core/cuda/products/patch.cuh>
#include <quern/core/cuda/reduce.cuh>
#include <quern/core/kernels/norm.h>

namespace quern::cuda {
namespace {

constexpr int warps = 16;

struct Standardizer {
  float mean;
  float scale;
};

/// The whole warp takes one row.
QUERN_DEVICE Standardizer measure(NormSpec spec, const BFloat16* row, int width) {
  const auto mean_of = [&](auto term) {
    float sum = 0;
#pragma unroll 8
    for (int column = threadIdx.x % warp_size * Patch::size; column < width; column += warp_size * Patch::size) {
      const WholeRuns::Run run = WholeRuns::read(row + column, Patch::size);
#pragma unroll
      for (int i = 0; i < Patch::size; ++i) sum += term(run[i]);
    }
    return reduce_lanes(sum, warp_size, [](float a, float b) { return a + b; }) / static_cast<float>(width);
  };
  const float mean = spec.center ? mean_of([](float x) { return x; }) : 0;
  return {mean, rsqrtf(mean_of([=](float x) { return (x - mean) * (x - mean); }) + spec.eps)};
}

__global__ void __launch_bounds__(warps* warp_size)
    norm_kernel(NormSpec spec, const BFloat16* x, const BFloat16* weight, const BFloat16* bias, BFloat16* y,
                int64_t rows, int width, const __grid_constant__ Target copies) {
  __shared__ Standardizer standards[Patch::warp_rows];
  const int64_t top = int64_t{blockIdx.x} * Patch::warp_rows;
  const int warp = static_cast<int>(threadIdx.x / warp_size);
  for (int r = warp; r < Patch::warp_rows && top + r < rows; r += warps) {
    if (r + warps < Patch::warp_rows && top + r + warps < rows) {
      for (int column = threadIdx.x % warp_size * 64; column < width; column += warp_size * 64)
        prefetch(x + (top + r + warps) * width + column);
    }
    const Standardizer standard = measure(spec, x + (top + r) * width, width);
    if (threadIdx.x % warp_size == 0) standards[r] = standard;
  }
  __syncthreads();

  // A patch counts its place from its warp's in a strip, and here all warps have the same rows.
  const int64_t strip_top = top - int64_t{Patch::row_in_strip() / Patch::warp_rows} * Patch::warp_rows;
  for (int left = warp * Patch::strip_columns; left < width; left += warps * Patch::strip_columns) {
    const Patch patch(strip_top, left, rows, width);
    const int64_t corner = patch.row * width + patch.column;
    std::array<WholeRuns::Run, Patch::size> runs;
#pragma unroll
    for (int r = 0; r < Patch::size; ++r) runs[r] = WholeRuns::read(x + corner + int64_t{r} * width, patch.count(r));
    const auto w = load(weight + patch.column, patch.columns);
    const auto b = load(bias + patch.column, bias ? patch.columns : 0);
    PatchWriter<WholeRuns, E4m3> writer(copies, patch);
#pragma unroll
    for (int r = 0; r < Patch::size; ++r) {
      const auto [mean, scale] = standards[patch.row - top + r];
      const auto run = make_pack<BFloat16>(
          [&](int i) { return patch.count(r) > 0 ? (runs[r][i] - mean) * scale * w[i] + b[i] : 0; });
      WholeRuns::write(y + corner + int64_t{r} * width, patch.count(r), run);
      Values values;
#pragma unroll
      for (int i = 0; i < Patch::size; ++i) values[i] = run[i];
      writer.put(r, values);
    }
    writer.finish();
  }
}

}  // namespace

void norm_to_fp8(NormSpec spec, In x, In weight, In bias, Out y, Operand<Out> copies) {
  require(has_whole_runs(x) && has_whole_runs(y), "FP8 on a GPU needs aligned bf16 rows, not {} {}", x.dtype, x.shape);
  norm_kernel<<<blocks_for(x.shape[0], Patch::warp_rows), warps * warp_size, 0, stream()>>>(
      spec, x.data<BFloat16>(), weight.data<BFloat16>(), bias.data<BFloat16>(), y.data<BFloat16>(), x.shape[0],
      static_cast<int>(x.shape[1]), Target(copies));
}

}  // namespace quern::cuda
