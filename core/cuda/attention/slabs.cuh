// The tensor cores' products of 64 rows by 16 terms, on bf16 matrices that lie in shared memory as slabs.
#pragma once

#include <utility>

#include <quern/core/cuda/tensor_map.h>
#include <quern/core/cuda/warpgroups.cuh>

namespace quern::cuda::hopper {

/// Slab by slab from left to right, each with all the rows.
template <int rows, int columns>
using Slabs = std::array<std::array<std::array<uint4, depth_bytes / sizeof(uint4)>, rows>, columns / slab>;

using Major = cute::GMMA::Major;
constexpr int terms_per_step = 16;

/// A factor in Slabs of `rows`. Its terms run along the rows if it is Major::K, and down the columns otherwise.
template <Major major, int rows>
class SharedFactor {
 public:
  QUERN_DEVICE explicit SharedFactor(const void* corner) : start_(cute::cast_smem_ptr_to_uint(corner) / unit) {}

  QUERN_DEVICE uint64_t operator[](int step) const {
    const int term = step * terms_per_step;
    const int bytes = major == Major::K ? term / slab * slab_stride + term % slab * 2 : term * depth_bytes;
    // PTX's matrix descriptor: the address, the strides between slabs and between eights of rows, and the swizzle.
    const uint32_t low = start_ + bytes / unit + (slab_stride / unit << 16U);
    return low | uint64_t{8 * depth_bytes / unit} << 32U | uint64_t{1} << 62U;
  }

 private:
  static constexpr int unit = 16;
  static constexpr int slab_stride = rows * depth_bytes;
  uint32_t start_;
};

/// One thread's share of 64 rows.
template <int columns>
using Sums = Floats<columns / 2>;

/// The same in bf16, as the next product's left factor.
template <int columns>
using RegisterFactor = std::array<Pack<BFloat16>, columns / terms_per_step>;

/// Keeps the compiler from moving a use of the sums past the product that writes them.
template <size_t count>
QUERN_DEVICE void fence(std::array<float, count>& sums) {
#pragma unroll
  for (float& sum : sums) cute::warpgroup_fence_operand(sum);
}

template <size_t steps>
QUERN_DEVICE void fence(std::array<Pack<BFloat16>, steps>& factor) {
#pragma unroll
  for (size_t i = 0; i < 4 * steps; ++i) cute::warpgroup_fence_operand(factor[i / 4].words[i % 4]);
}

template <class Instruction, size_t count, class... Factors>
QUERN_DEVICE void issue(std::array<float, count>& sums, bool adds, Factors... factors) {
  [&]<size_t... i>(std::index_sequence<i...>) {
    Instruction::fma(factors..., sums[i]..., static_cast<cute::GMMA::ScaleOut>(adds));
  }(std::make_index_sequence<count>{});
}

/// Starts sums = a b, as one batch to wait for.
template <int terms, size_t count, Major a_major, int a_rows, Major b_major, int b_rows>
QUERN_DEVICE void start_product(std::array<float, count>& sums, SharedFactor<a_major, a_rows> a,
                                SharedFactor<b_major, b_rows> b) {
  using Instruction = std::conditional_t<count == 32, cute::SM90_64x64x16_F32BF16BF16_SS<a_major, b_major>,
                                         cute::SM90_64x128x16_F32BF16BF16_SS<a_major, b_major>>;
  cute::warpgroup_arrive();
#pragma unroll
  for (int step = 0; step < terms / terms_per_step; ++step) issue<Instruction>(sums, step > 0, a[step], b[step]);
  cute::warpgroup_commit_batch();
}

/// Starts sums += a b, likewise.
template <size_t count, size_t steps, int b_rows>
QUERN_DEVICE void start_adding(std::array<float, count>& sums, const std::array<Pack<BFloat16>, steps>& a,
                               SharedFactor<Major::MN, b_rows> b) {
  using Instruction = std::conditional_t<count == 32, cute::SM90_64x64x16_F32BF16BF16_RS<Major::K, Major::MN>,
                                         cute::SM90_64x128x16_F32BF16BF16_RS<Major::K, Major::MN>>;
  cute::warpgroup_arrive();
#pragma unroll
  for (size_t step = 0; step < steps; ++step) {
    const auto& words = a[step].words;
    issue<Instruction>(sums, true, words[0], words[1], words[2], words[3], b[static_cast<int>(step)]);
  }
  cute::warpgroup_commit_batch();
}

/// Starts loading from the given corner of a stack of matrices.
template <int rows, int columns>
QUERN_DEVICE void load_slabs(const CUtensorMap& map, void* barrier, Slabs<rows, columns>& to, int matrix, int row,
                             int column) {
#pragma unroll
  for (int i = 0; i < rows / slab * (columns / slab); ++i) {
    const int down = i % (rows / slab) * slab;
    const int across = i / (rows / slab);
    cute::SM90_TMA_LOAD_3D::copy(&map, static_cast<uint64_t*>(barrier),
                                 static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL), &to[across][down],
                                 column + across * slab, row + down, matrix);
  }
}

}  // namespace quern::cuda::hopper
