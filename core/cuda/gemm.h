// One cuBLASLt call, with the algorithm chosen for it. `matmul` shapes its operands to suit.
#pragma once

#include <optional>

#include <quern/core/view.h>

namespace quern::cuda {

/// As for `matmul`, but every matrix has a `leading_dimension`, and the bias is contiguous and 16-byte aligned.
struct Gemm {
  static constexpr int64_t workspace_bytes = int64_t{32} << 20U;

  In a;
  In b;
  In bias;
  In addend;
  Out y;
  In a_scale;  ///< these two for FP8, where both factors are contiguous along k
  In b_scale;

  /// Whether it runs long enough, a few microseconds, for the choice of kernel to matter.
  bool is_large() const { return y.numel() * a.shape[2] >= int64_t{1} << 30U; }
  void run(std::byte* workspace) const;
};

/// That of [batch, rows, columns] matrices, if they are contiguous along dimension `inner`, 1 or 2, and do not overlap.
inline std::optional<int64_t> leading_dimension(const In& x, int inner) {
  const int outer = 3 - inner;
  if (x.shape[inner] > 1 && x.strides[inner] != 1) return std::nullopt;
  if (x.shape[outer] == 1) return x.shape[inner];
  return x.strides[outer] >= x.shape[inner] ? std::optional(x.strides[outer]) : std::nullopt;
}

}  // namespace quern::cuda
