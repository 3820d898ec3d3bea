// CUTLASS's persistent grouped product for Hopper. A small kernel first writes each group's size and addresses, so the
// host never learns them. Each instantiation takes a minute to compile, and has a file of its own.
#pragma once

#include <type_traits>

#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/device/gemm_universal_adapter.h>
#include <cutlass/gemm/group_array_problem_shape.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

#include <quern/core/cuda/context.h>
#include <quern/core/cuda/grouped/problem.h>

namespace quern::cuda {

using Bf16 = cutlass::bfloat16_t;
using RowMajor = cutlass::layout::RowMajor;
using ColumnMajor = cutlass::layout::ColumnMajor;

template <class LayoutA, class LayoutB, class Result>
struct HopperProduct {
  /// Only f32 results are added to.
  static constexpr bool wide = std::is_same_v<Result, float>;
  static constexpr int input_alignment = 16 / sizeof(Bf16);
  static constexpr int result_alignment = 16 / sizeof(Result);
  using Addend = std::conditional_t<wide, float, void>;

  using Tile = cute::Shape<cute::_128, cute::_256, cute::_64>;
  using Cluster = cute::Shape<cute::_2, cute::_1, cute::_1>;
  /// In f32, wider pieces would take the shared memory of the main loop's fourth stage.
  using ResultTile = cute::Shape<cute::_128, std::conditional_t<wide, cute::_16, cute::_32>>;

  using Epilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
      cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Tile, Cluster, ResultTile, float, float, Addend, RowMajor*,
      result_alignment, Result, RowMajor*, result_alignment, cutlass::epilogue::PtrArrayTmaWarpSpecializedCooperative,
      cutlass::epilogue::fusion::LinearCombination<Result, float, Result>>::CollectiveOp;
  using MainLoop = typename cutlass::gemm::collective::CollectiveBuilder<
      cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Bf16, LayoutA*, input_alignment, Bf16, LayoutB*,
      input_alignment, float, Tile, Cluster, cutlass::gemm::collective::StageCount<4>,
      cutlass::gemm::KernelPtrArrayTmaWarpSpecializedCooperative>::CollectiveOp;
  using Size = cute::Shape<int, int, int>;
  using Kernel = cutlass::gemm::kernel::GemmUniversal<cutlass::gemm::GroupProblemShape<Size>, MainLoop, Epilogue>;
  static_assert(Kernel::SharedStorageSize <= cutlass::gemm::collective::detail::sm90_smem_capacity_bytes);

  /// An entry for each group.
  struct Tables {
    Size* sizes;
    const Bf16** a;
    const Bf16** b;
    Result** y;
    typename Kernel::InternalStrideA* a_strides;
    typename Kernel::InternalStrideB* b_strides;
    typename Kernel::InternalStrideD* y_strides;
  };
};

/// The stride's other two modes are constants.
template <class Stride>
__device__ void set_leading_dimension(Stride& stride, int64_t value) {
  constexpr int mode = cute::is_static_v<decltype(cute::get<0>(Stride{}))> ? 1 : 0;
  cute::get<mode>(stride) = value;
}

/// CUTLASS gives a group with m = 0 no tile. With k = 0 it would store accumulators that nothing has set.
template <class Tables>
__global__ void describe_groups_kernel(GroupedProblem problem, Tables tables) {
  using Result = std::remove_reference_t<decltype(**tables.y)>;
  for (int64_t group = threadIdx.x; group < problem.groups; group += blockDim.x) {
    const auto [m, n, k] = problem.size(group);
    tables.sizes[group] = cute::make_shape(static_cast<int>(m), static_cast<int>(n), static_cast<int>(k));
    tables.a[group] = problem.a.of_group<const Bf16>(group, problem.starts);
    tables.b[group] = problem.b.of_group<const Bf16>(group, problem.starts);
    tables.y[group] = problem.y.of_group<Result>(group, problem.starts);
    set_leading_dimension(tables.a_strides[group], problem.a.leading_dimension());
    set_leading_dimension(tables.b_strides[group], problem.b.leading_dimension());
    set_leading_dimension(tables.y_strides[group], problem.y.leading_dimension());
  }
}

template <class LayoutA, class LayoutB, class Result>
void multiply_on_hopper(const GroupedProblem& problem) {
  using Product = HopperProduct<LayoutA, LayoutB, Result>;
  using Gemm = cutlass::gemm::device::GemmUniversalAdapter<typename Product::Kernel>;

  typename Product::Tables tables{};
  const auto allocate = [&]<class... T>(T*&... table) { ((table = scratch<T>(problem.groups)), ...); };
  allocate(tables.sizes, tables.a, tables.b, tables.y, tables.a_strides, tables.b_strides, tables.y_strides);
  constexpr unsigned threads = 256;
  describe_groups_kernel<<<1, threads, 0, stream()>>>(problem, tables);

  typename Gemm::Arguments arguments{};
  arguments.mode = cutlass::gemm::GemmUniversalMode::kGrouped;
  arguments.problem_shape = {static_cast<int>(problem.groups), tables.sizes, nullptr};
  arguments.mainloop = {tables.a, tables.a_strides, tables.b, tables.b_strides};
  arguments.epilogue.ptr_D = tables.y;
  arguments.epilogue.dD = tables.y_strides;
  arguments.epilogue.dC = tables.y_strides;
  if constexpr (Product::wide) arguments.epilogue.ptr_C = const_cast<const Result**>(tables.y);
  arguments.epilogue.thread.alpha = 1;
  arguments.epilogue.thread.beta = problem.accumulate ? 1 : 0;  // at 0, y is not read
  const auto [m, n, k] = problem.largest;
  arguments.hw_info.sm_count = multiprocessors_for(2.0 * static_cast<double>(m * n * k));
  // Tiles that run together then share rows of a, which is read once however long the group is.
  arguments.scheduler.raster_order = Product::Kernel::TileScheduler::RasterOrderOptions::AlongN;

  std::byte* workspace = scratch_bytes(static_cast<int64_t>(Gemm::get_workspace_size(arguments)));
  const cutlass::Status status = Gemm().run(arguments, workspace, stream());
  require(status == cutlass::Status::kSuccess, "CUTLASS: {}", cutlassGetStatusString(status));
}

}  // namespace quern::cuda
