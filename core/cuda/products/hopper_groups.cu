#include <quern/core/cuda/products/hopper.h>
#include <quern/core/cuda/products/hopper_swept.cuh>

namespace quern::cuda::hopper {
namespace {

struct Store {
  static constexpr int parts = 1;
  int64_t width;
  BFloat16* y;

  QUERN_DEVICE void prefetch_row(int64_t /*row*/, int64_t /*column*/) const {}

  template <class Product>
  QUERN_DEVICE void operator()(const Patch& patch, Product product) const {
#pragma unroll
    for (int r = 0; r < Patch::size; ++r)
      WholeRuns::write(y + (patch.row + r) * width + patch.column, patch.count(r), product(r, 0));
  }
};

/// Sets a group's f32 matrix, or adds to it without reading it. Only one thread adds to each element.
template <bool fp8>
struct AddToGroup {
  struct Shared {};
  static constexpr int stages = 4;
  static constexpr int sweepers = 0;
  static constexpr int parts = 1;
  static constexpr bool by_group = true;
  /// The tensor cores keep about 14 bits of an FP8 sum, so a long one leaves them in pieces.
  static constexpr int max_terms = fp8 ? 8192 : std::numeric_limits<int>::max();
  float* y;
  int64_t spacing;
  int width;
  bool accumulate;

  template <class Sums>
  QUERN_DEVICE void operator()(const Sums& sums, float scale, const Tile& own, int rows, bool first) const {
    const int top = own.row + row_of_sum(0);
    const int left = own.column + column_of_sum(0);
    float* corner = y + own.group * spacing + int64_t{top} * width + left;
    const bool adds = accumulate || !first;
    if (adds && own.k_end == own.k_begin) return;
#pragma unroll
    for (int i = 0; i < cute::size(sums); i += 2) {
      const int row = row_of_sum(i) - row_of_sum(0);
      const int column = column_of_sum(i) - column_of_sum(0);
      if (row >= rows - top || column >= width - left) continue;
      auto* to = reinterpret_cast<float2*>(corner + int64_t{row} * width + column);
      const float2 values{sums(i) * scale, sums(i + 1) * scale};
      if (adds) {
        atomicAdd(to, values);
      } else {
        *to = values;
      }
    }
  }
};

}  // namespace

bool product(const Factors<In>& factors, const Out& y) {
  const Swept<Store> ending{{y.shape[1], y.data<BFloat16>()}};
  const auto run = [&]<class A, class B>(A, B) { return multiply<A, B>(factors, y.shape[0], y.shape[1], ending); };
  return has_whole_runs(y) && (run(Bf16Rows{}, Bf16Rows{}) || run(Bf16Rows{}, Bf16Columns{}) ||
                               run(E4m3Rows{}, E4m3Rows{}) || run(E5m2Rows{}, E4m3Rows{}));
}

bool product_by_group(const Factors<In>& factors, bool accumulate, const Out& y) {
  const auto run = [&]<class A, class B>(A, B) {
    const AddToGroup<is_fp8(A::dtype)> ending{y.data<float>(), y.strides[0], static_cast<int>(y.shape[2]), accumulate};
    return multiply<A, B>(factors, y.shape[1], y.shape[2], ending);
  };
  const bool in_pairs =
      reinterpret_cast<uintptr_t>(y.bytes) % sizeof(float2) == 0 && (y.strides[0] | y.shape[2]) % 2 == 0;
  return in_pairs && (run(Bf16Columns{}, Bf16Columns{}) || run(E5m2Rows{}, E4m3Rows{}));
}

}  // namespace quern::cuda::hopper
