// The head's loss with no pass over the logits. The product's ending stores exp(logit - shift) and sums that by row,
// and the sum then only scales the gradient. The shift cannot wait for the row's maximum, so it follows the target's
// logit. That serves up to a loss of about 100; past that, the chunk is done again in the ordinary way.
#include <quern/core/cuda/fault.cuh>
#include <quern/core/cuda/products/hopper.h>
#include <quern/core/cuda/products/hopper_swept.cuh>
#include <quern/core/cuda/reduce.cuh>
#include <quern/core/cuda/softmax.h>
#include <quern/core/kernels/math.h>

namespace quern::cuda::hopper {
namespace {

/// By which the shift exceeds the target's logit, so as to use the range below 1 too.
constexpr float margin = 40;
/// Of a thread's 64 terms. It leaves room for a row's sum and for products with it.
constexpr float max_sum = 0x1p88F;
/// Up to here, rounding to bf16 moves the target's logit by much less than the margin.
constexpr float max_logit = 1024;

/// The rows to do again, as a product's `starts`: none or all.
struct Again {
  int32_t begin;
  int32_t end;
};

__global__ void __launch_bounds__(block_size)
    shift_kernel(In x, In weight, const int32_t* targets, float* shifts, Again* again, IndexFault* fault) {
  constexpr int n = pack_size<BFloat16>;
  const int64_t rows = x.shape[0];
  const int64_t row = row_index();
  const int target = row < rows ? targets[row] : -1;
  const bool counts = target >= 0 && check_index(target, weight.shape[0], fault);
  const int64_t width = counts ? x.shape[1] : 0;
  float logit = 0;
  for (int64_t column = int64_t{threadIdx.x} * n; column < width; column += int64_t{blockDim.x} * n) {
    const auto a = load(x.data<BFloat16>() + row * x.strides[0] + column, width - column);
    const auto b = load(weight.data<BFloat16>() + target * weight.strides[0] + column, width - column);
    for (int i = 0; i < n; ++i) logit += a[i] * b[i];
  }
  logit = sum_row(logit);
  if (row >= rows || threadIdx.x > 0) return;
  shifts[row] = counts ? logit + margin : std::numeric_limits<float>::infinity();
  if (!(fabsf(logit) <= max_logit)) again->end = static_cast<int32_t>(rows);
}

struct Exponentiate {
  static constexpr int parts = 1;
  int64_t width;
  int64_t rows;
  const float* shifts;
  BFloat16* y;
  int64_t stride;
  float* partials;
  Again* again;

  QUERN_DEVICE void prefetch_row(int64_t /*row*/, int64_t /*column*/) const {}

  template <class Product>
  QUERN_DEVICE void operator()(const Patch& patch, Product product) const {
    const Values shift = row_values(shifts, patch, std::numeric_limits<float>::infinity());
    Values sums{};
    float all = 0;
#pragma unroll
    for (int r = 0; r < Patch::size; ++r) {
      const WholeRuns::Run logits = product(r, 0);
      const auto terms =
          make_pack<BFloat16>([&](int i) { return i < patch.columns ? math::exp(logits[i] - shift[r]) : 0; });
      WholeRuns::write(y + (patch.row + r) * stride + patch.column, patch.count(r), terms);
      // As they were rounded, so that a certain target has a loss and a gradient of exactly 0.
#pragma unroll
      for (int i = 0; i < Patch::size; ++i) sums[r] += terms[i];
      all += sums[r];
    }
    if (!(all <= max_sum)) again->end = static_cast<int32_t>(rows);
    store_row_sums(partials, rows, patch, sums);
  }
};

/// `scales` arrives with the rows' sums.
__global__ void finish_kernel(Exponentiate done, const int32_t* targets, float* losses, float* scales) {
  const int64_t row = thread_index();
  if (row >= done.rows) return;
  const float sum = std::exchange(scales[row], 1.F);
  if (done.again->end > 0) return;
  losses[row] = 0;
  if (targets[row] < 0 || targets[row] >= done.width) return;
  BFloat16* target = done.y + row * done.stride + targets[row];
  const float term = load_one(target);
  losses[row] = sum < 2 * term ? log1pf((sum - term) / term) : logf(sum) - logf(term);
  store_one(target, term - sum);
  scales[row] = 1 / sum;
}

}  // namespace

bool head_loss(const In& x, const In& weight, const In& targets, const Out& losses, const Out& gradient,
               const Out& scales) {
  Factors<In> factors{x, weight, {}, {}, {}};
  Out padded = gradient;
  padded.shape[1] = gradient.strides[0];
  if (!suits(factors, DType::bf16, DType::bf16, true, true) || !has_whole_runs(padded)) return false;
  const int64_t rows = gradient.shape[0];
  const int64_t classes = gradient.shape[1];
  const int64_t strips = ceil_div(classes, Patch::strip_columns);
  auto* shifts = scratch<float>(rows);
  auto* again = scratch<Again>(1);
  const Exponentiate sweep{
      classes, rows, shifts, gradient.data<BFloat16>(), gradient.strides[0], scratch<float>(strips * rows), again};

  check(cudaMemsetAsync(again, 0, sizeof(Again), stream()));
  const dim3 block = row_block(warp_size);
  shift_kernel<<<blocks_for(rows, block.y), block, 0, stream()>>>(x, weight, targets.data<int32_t>(), shifts, again,
                                                                  index_fault("cross_entropy"));
  multiply<Bf16Rows, Bf16Rows>(factors, rows, classes, Swept<Exponentiate>{sweep});
  sum_partials(sweep.partials, strips, scales);

  factors.starts = {reinterpret_cast<const std::byte*>(again), DType::i32, {2}, {1}};
  product(factors, padded);
  cross_entropy_if(&again->end, gradient, targets, losses, true);
  finish_kernel<<<blocks_for(rows), block_size, 0, stream()>>>(sweep, targets.data<int32_t>(), losses.data<float>(),
                                                               scales.data<float>());
  return true;
}

}  // namespace quern::cuda::hopper
