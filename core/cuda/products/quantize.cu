// Both FP8 copies and the next step's scale come from one read. The loss's gradient is never stored in bf16.
#include <quern/core/cuda/products/patch.cuh>
#include <quern/core/kernels/math.h>

namespace quern::cuda {
namespace {

struct Source {
  const BFloat16* x;
  int64_t height;
  int64_t width;
  int64_t row_stride;
  int64_t matrix_stride;
};

template <class Code>
__global__ void __launch_bounds__(Patch::threads)
    quantize_kernel(Source source, const int32_t* sources, int divisor, Target target) {
  const Patch patch = own_patch(source.height, source.width);
  const BFloat16* x = source.x + blockIdx.y * source.matrix_stride + patch.column;
  if (target.rows) target.rows += blockIdx.y * target.height * target.width;
  if (target.columns) target.columns += blockIdx.y * target.height * target.width;

  std::array<int64_t, Patch::size> rows;
#pragma unroll
  for (int r = 0; r < Patch::size; ++r)
    rows[r] = r >= patch.rows ? -1 : sources ? sources[patch.row + r] : patch.row + r;
  std::array<WholeRuns::Run, Patch::size> runs;
#pragma unroll
  for (int r = 0; r < Patch::size; ++r) {
    const int64_t row = sources ? static_cast<int>(rows[r]) / divisor : rows[r];
    runs[r] = WholeRuns::read(x + row * source.row_stride, rows[r] < 0 ? 0 : patch.columns);
  }
  PatchWriter<WholeRuns, Code> writer(target, patch);
#pragma unroll
  for (int r = 0; r < Patch::size; ++r) {
    Values values;
#pragma unroll
    for (int i = 0; i < Patch::size; ++i) values[i] = i < patch.columns ? runs[r][i] : 0;
    writer.put(r, values);
  }
  writer.finish();
}

__global__ void __launch_bounds__(Patch::threads)
    loss_gradient_kernel(Source logits, const int32_t* targets, const float* losses,
                         const __grid_constant__ Target target) {
  const Patch patch = own_patch(logits.height, logits.width);
  const BFloat16* first_row = logits.x + patch.row * logits.row_stride;
  // Each of the lanes that share these rows looks up one of them.
  const int own = static_cast<int>(threadIdx.x % Patch::across);
  const int own_target = own < patch.rows ? targets[patch.row + own] : -1;
  std::array<WholeRuns::Run, Patch::size> runs;
#pragma unroll
  for (int r = 0; r < Patch::size; ++r)
    runs[r] = WholeRuns::read(first_row + r * logits.row_stride + patch.column, patch.count(r));
  const bool scored = own_target >= 0 && own_target < logits.width;
  const float own_log_sum =
      scored ? load_one(first_row + own * logits.row_stride + own_target) + losses[patch.row + own] : 0;

  PatchWriter<WholeRuns, E5m2> writer(target, patch);
#pragma unroll
  for (int r = 0; r < Patch::size; ++r) {
    const float log_sum = __shfl_sync(whole_warp, own_log_sum, r, Patch::across);
    const int wanted = __shfl_sync(whole_warp, own_target, r, Patch::across);
    const int count = wanted < 0 ? 0 : patch.columns;
    const int at = wanted - static_cast<int>(patch.column);
    Values values;
#pragma unroll
    for (int i = 0; i < Patch::size; ++i)
      values[i] = i < count ? math::exp(runs[r][i] - log_sum) - (i == at ? 1.F : 0.F) : 0;
    writer.put(r, values);
  }
  writer.finish();
}

__global__ void advance_kernel(const int32_t* applied, Fp8Scale* scales, int64_t count) {
  if (const int64_t i = thread_index(); i < count)
    scales[i].advance(*applied != 0, ceiling_of(static_cast<Role>(i % roles)));
}

/// A row may end inside a run, if its stride leaves room for the rest.
Source source_of(const In& matrices) {
  const In x = matrices.stacked();
  require(x.dtype == DType::bf16 && reinterpret_cast<uintptr_t>(x.bytes) % 16 == 0 &&
              (x.strides[0] | x.strides[1]) % Patch::size == 0,
          "FP8 on a GPU needs aligned bf16 rows, not {} {}", x.dtype, x.shape);
  return {x.data<BFloat16>(), x.shape[1], x.shape[2], x.strides[1], x.strides[0]};
}

}  // namespace

void quantize(In x, In sources, int64_t divisor, Operand<Out> y) {
  Source source = source_of(x);
  if (sources) source.height = sources.numel();
  const auto kernel =
      y.rows.dtype == DType::e5m2 || y.columns.dtype == DType::e5m2 ? quantize_kernel<E5m2> : quantize_kernel<E4m3>;
  const dim3 grid(strips_in(source.height, source.width), x.stacked().shape[0]);
  kernel<<<grid, Patch::threads, 0, stream()>>>(source, sources.data<int32_t>(), static_cast<int>(divisor), Target(y));
}

void quantize_loss_gradient(In logits, In targets, In losses, Operand<Out> y) {
  const Source source = source_of(logits);
  loss_gradient_kernel<<<strips_in(source.height, source.width), Patch::threads, 0, stream()>>>(
      source, targets.data<int32_t>(), losses.data<float>(), Target(y));
}

void advance_scales(In applied, Out scales) {
  const int64_t count = scales.shape[0] * roles;
  advance_kernel<<<blocks_for(count), block_size, 0, stream()>>>(applied.data<int32_t>(), scales.data<Fp8Scale>(),
                                                                 count);
}

}  // namespace quern::cuda
