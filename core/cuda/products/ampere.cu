// CUTLASS's grouped product. The host never learns the groups' sizes: a small kernel writes each group's problem from
// `starts`, and the product's blocks share out the tiles among themselves.
#include <cutlass/gemm/device/gemm_grouped.h>
#include <cutlass/gemm/kernel/default_gemm_grouped.h>

#include <quern/core/cuda/pack.cuh>
#include <quern/core/cuda/products/ampere.h>

namespace quern::cuda::ampere {
namespace {

using Element = cutlass::bfloat16_t;
using cutlass::gemm::GemmCoord;
using cutlass::gemm::GemmShape;
using cutlass::layout::ColumnMajor;
using cutlass::layout::RowMajor;

constexpr int access = pack_size<Element>;
/// They take 64 KiB of shared memory, which every such GPU can give a block.
constexpr int stages = 4;

/// The layouts are those of a[m, k] and of b[k, n].
template <class LayoutA, class LayoutB, class Result>
using Grouped = cutlass::gemm::device::GemmGrouped<typename cutlass::gemm::kernel::DefaultGemmGrouped<
    Element, LayoutA, cutlass::ComplexTransform::kNone, access, Element, LayoutB, cutlass::ComplexTransform::kNone,
    access, Result, RowMajor, float, cutlass::arch::OpClassTensorOp, cutlass::arch::Sm80, GemmShape<128, 128, 32>,
    GemmShape<64, 64, 32>, GemmShape<16, 8, 16>,
    cutlass::epilogue::thread::LinearCombination<Result, pack_size<Result>, float, float>,
    cutlass::gemm::threadblock::GemmBatchedIdentityThreadblockSwizzle, stages,
    cutlass::gemm::kernel::GroupScheduleMode::kDeviceOnly>::GemmKernel>;

/// Where each group's matrix lies.
template <class T>
struct Matrices {
  T** addresses;
  int64_t* leading;

  explicit Matrices(int64_t groups) : addresses(scratch<T*>(groups)), leading(scratch<int64_t>(groups)) {}

  template <class Byte>
  QUERN_DEVICE void set(int64_t group, const View<Byte>& x, int64_t offset) const {
    addresses[group] = const_cast<T*>(x.template data<T>()) + offset;
    leading[group] = max(x.strides[-2], x.strides[-1]);
  }
};

template <class Result>
struct Problems {
  GemmCoord* sizes;
  Matrices<Element> a;
  Matrices<Element> b;
  Matrices<Result> y;
};

/// The grid's x is the group. CUTLASS reads out of bounds for a sum of no terms, so an empty group gets no tiles, and
/// the grid's y shares out the zeroing of its sum.
template <class Result>
__global__ void describe_kernel(Factors<In> factors, bool accumulate, Out y, Problems<Result> problems) {
  const auto& [a, b, a_scale, b_scale, starts] = factors;
  const int64_t group = blockIdx.x;
  const int64_t start = starts.data<int32_t>()[group];
  const auto size = static_cast<int>(starts.data<int32_t>()[group + 1] - start);
  const bool by_group = y.shape.rank() == 3;
  const auto n = static_cast<int>(y.shape[-1]);
  if (blockIdx.y == 0 && threadIdx.x == 0) {
    problems.sizes[group] = by_group ? GemmCoord(size > 0 ? static_cast<int>(y.shape[1]) : 0, n, size)
                                     : GemmCoord(size, n, static_cast<int>(a.shape[1]));
    problems.a.set(group, a, start * a.strides[by_group ? 1 : 0]);
    problems.b.set(group, b, by_group ? start * b.strides[1] : group * b.strides[0]);
    problems.y.set(group, y, (by_group ? group : start) * y.strides[0]);
  }
  if (!by_group || accumulate || size > 0) return;
  float* sum = y.data<float>() + group * y.strides[0];
  const int64_t step = int64_t{gridDim.y} * block_size;
  for (int64_t i = int64_t{blockIdx.y} * block_size + threadIdx.x; i < y.shape[1] * n; i += step) sum[i] = 0;
}

template <class LayoutA, class LayoutB, class Result>
void multiply(const Factors<In>& factors, bool accumulate, const Out& y) {
  using Product = Grouped<LayoutA, LayoutB, Result>;
  constexpr int blocks_for_zeroing = 16;
  static const int resident = Product::maximum_active_blocks();
  require(resident > 0, "this GPU has no room for a block of the grouped product");

  const auto groups = static_cast<int>(factors.starts.numel() - 1);
  const Problems<Result> problems{scratch<GemmCoord>(groups), Matrices<Element>(groups), Matrices<Element>(groups),
                                  Matrices<Result>(groups)};
  describe_kernel<<<dim3(groups, blocks_for_zeroing), block_size, 0, stream()>>>(factors, accumulate, y, problems);

  const auto work = static_cast<double>(factors.a.numel() * y.shape[-1] * size_of(DType::bf16));
  const auto& [sizes, a, b, sums] = problems;
  const typename Product::Arguments arguments(sizes, groups, resident * multiprocessors_for(work),
                                              {1.F, accumulate ? 1.F : 0.F}, a.addresses, b.addresses, sums.addresses,
                                              sums.addresses, a.leading, b.leading, sums.leading, sums.leading);
  const cutlass::Status status = Product()(arguments, nullptr, stream());
  require(status == cutlass::Status::kSuccess, "the grouped product failed: {}", cutlassGetStatusString(status));
}

/// Whether x is made of whole, aligned runs of 16 bytes along dimension `along`, which counts from the end.
template <class Byte>
bool has_runs(const View<Byte>& x, DType dtype, int along) {
  const int64_t between = x.strides[along == -1 ? -2 : -1] | (x.shape.rank() == 3 ? x.strides[0] : 0);
  const auto bits = reinterpret_cast<uintptr_t>(x.bytes) | (x.shape[along] | between) * size_of(dtype);
  return x.dtype == dtype && x.strides[along] == 1 && x.strides[along == -1 ? -2 : -1] > 0 && bits % 16 == 0;
}

}  // namespace

bool multiply_groups(const Factors<In>& factors, bool accumulate, const Out& y) {
  const auto suits = [&](int a_along, int b_along, DType result) {
    return properties().major >= 8 && has_runs(factors.a, DType::bf16, a_along) &&
           has_runs(factors.b, DType::bf16, b_along) && has_runs(y, result, -1);
  };
  if (y.shape.rank() == 3) {
    if (!suits(-2, -2, DType::f32)) return false;
    multiply<ColumnMajor, RowMajor, float>(factors, accumulate, y);
  } else if (suits(-1, -1, DType::bf16)) {
    multiply<RowMajor, ColumnMajor, Element>(factors, accumulate, y);
  } else if (suits(-1, -2, DType::bf16)) {
    multiply<RowMajor, RowMajor, Element>(factors, accumulate, y);
  } else {
    return false;
  }
  return true;
}

}  // namespace quern::cuda::ampere
