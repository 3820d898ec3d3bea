// The elementwise work around a matrix product goes in patches of 8 by 8. A thread holds a whole patch, so it makes
// the transposed FP8 copy in registers, and its warp's accesses still fill every sector that they touch.
#pragma once

#include <cuda_fp8.h>

#include <quern/core/cuda/pack.cuh>
#include <quern/core/kernels/operand.h>

namespace quern::cuda {

using E4m3 = __nv_fp8_e4m3;
using E5m2 = __nv_fp8_e5m2;

struct Patch {
  static constexpr int size = 8;
  /// 128 threads make a strip of patches. A warp has four rows of them.
  static constexpr int threads = 128;
  static constexpr int strip_rows = 128;
  static constexpr int strip_columns = 64;
  static constexpr int across = strip_columns / size;
  static constexpr int warp_rows = warp_size / across * size;

  int64_t row;
  int64_t column;
  int rows;     ///< of the matrix from here on, at most 2 * size; negative past its end
  int columns;  ///< likewise

  QUERN_DEVICE static int row_in_strip() { return static_cast<int>(threadIdx.x % threads) / across * size; }
  QUERN_DEVICE static int column_in_strip() { return static_cast<int>(threadIdx.x % across) * size; }

  QUERN_DEVICE Patch(int64_t top, int64_t left, int64_t height, int64_t width)
      : row(top + row_in_strip()),
        column(left + column_in_strip()),
        rows(left_of(height - row)),
        columns(left_of(width - column)) {}

  QUERN_DEVICE int count(int r) const { return r < rows ? columns : 0; }

 private:
  QUERN_DEVICE static int left_of(int64_t count) {
    return static_cast<int>(max(min(count, int64_t{2 * size}), int64_t{-2 * size}));
  }
};

using Values = Floats<Patch::size>;

/// Over the lanes that differ in the bits from `first_distance` up to `end_distance`.
QUERN_DEVICE void sum_lanes(Values& values, int first_distance, int end_distance) {
#pragma unroll
  for (int distance = first_distance; distance < end_distance; distance *= 2) {
#pragma unroll
    for (float& value : values) value += __shfl_xor_sync(whole_warp, value, distance);
  }
}

QUERN_DEVICE __nv_bfloat162 as_pair(uint32_t word) {
  __nv_bfloat162_raw pair;
  memcpy(&pair, &word, sizeof pair);
  return pair;
}

/// Runs of 8 elements of T. If they are `whole`, each is 16 aligned bytes, and needs no element-wise path.
template <class T, bool whole>
struct Runs {
  using Element = T;
  using Run = Pack<T, Patch::size>;

  QUERN_DEVICE static Run read(const T* from, int count) {
    if constexpr (whole) {
      const uint4 bits = count > 0 ? *reinterpret_cast<const uint4*>(from) : uint4{};
      return {{bits.x, bits.y, bits.z, bits.w}};
    } else {
      return load<T, Patch::size>(from, count);
    }
  }

  QUERN_DEVICE static void write(T* to, int count, const Run& run) {
    if constexpr (whole) {
      if (count > 0) __stwb(reinterpret_cast<uint4*>(to), {run.words[0], run.words[1], run.words[2], run.words[3]});
    } else {
      store(to, count, run);
    }
  }

  QUERN_DEVICE static Run add(Run a, const Run& b) {
#pragma unroll
    for (int w = 0; w < Run::word_count; ++w) {
      if constexpr (Run::narrow) {
        const __nv_bfloat162_raw sum = __hadd2(as_pair(a.words[w]), as_pair(b.words[w]));
        memcpy(&a.words[w], &sum, sizeof sum);
      } else {
        a.words[w] = __float_as_uint(a[w] + b[w]);
      }
    }
    return a;
  }

  QUERN_DEVICE static Run round(const Values& values) {
    return make_pack<T, Patch::size>([&](int i) { return values[i]; });
  }
};
using WholeRuns = Runs<BFloat16, true>;

/// A value for each of the patch's rows, or else `fallback`.
QUERN_DEVICE Values row_values(const float* values, const Patch& patch, float fallback) {
  Values result;
#pragma unroll
  for (int r = 0; r < Patch::size; ++r) result[r] = values && r < patch.rows ? __ldg(values + patch.row + r) : fallback;
  return result;
}

/// Adds up the patches' sums of each row within a strip, for partials[strips across, all_rows].
QUERN_DEVICE void store_row_sums(float* partials, int64_t all_rows, const Patch& patch, Values sums) {
  sum_lanes(sums, 1, Patch::across);
  const int count = patch.column % Patch::strip_columns == 0 && patch.columns > 0 ? patch.rows : 0;
  store(partials + patch.column / Patch::strip_columns * all_rows + patch.row, count, Runs<float, false>::round(sums));
}

/// An Operand's addresses. Its copies are contiguous.
struct Target {
  std::byte* rows = nullptr;
  std::byte* columns = nullptr;
  Fp8Scale* scale = nullptr;
  int64_t height = 0;  ///< these two with FP8's padding
  int64_t width = 0;

  explicit Target(const Operand<Out>& y)
      : rows(y.rows.bytes), columns(y.columns.bytes), scale(y.scale.data<Fp8Scale>()) {
    if (!y.rows && !y.columns) return;
    height = y.rows ? y.rows.shape[-2] : y.columns.shape[-1];
    width = y.rows ? y.rows.shape[-1] : y.columns.shape[-2];
  }
};

/// Writes one patch of a target, `shift` columns to the right, as Code: an FP8 type, or else that of the runs R.
/// All lanes of a warp must `finish`.
template <class R, class Code>
class PatchWriter {
  static constexpr bool fp8 = sizeof(Code) == 1;

 public:
  QUERN_DEVICE PatchWriter(const Target& target, const Patch& patch, int64_t shift = 0)
      : target_(target),
        patch_(patch),
        column_(patch.column + shift),
        next_row_(reinterpret_cast<Code*>(target.rows) + patch.row * target.width + column_),
        // FP8's padding is written too.
        inside_(patch.rows + static_cast<int>(patch.row % fp8_alignment) > 0 &&
                patch.columns + static_cast<int>(patch.column % fp8_alignment) > 0) {
    // Through the first cache, or every warp would queue for one line of the second. A stale maximum costs an atomic.
    const float4 scale = target.scale ? __ldg(reinterpret_cast<const float4*>(target.scale)) : float4{};
    memcpy(&scale_, &scale, sizeof scale);
  }

  /// Row after row.
  QUERN_DEVICE void put(int r, const Values& values) {
    if (fp8 || target_.scale) {
#pragma unroll
      for (const float value : values) largest_ = fmaxf(largest_, fabsf(value));
    }
    if constexpr (fp8) {
      codes_[r] = {encode(values, 0), encode(values, 4)};
      if (target_.rows && inside_) __stwb(reinterpret_cast<uint2*>(next_row_), {codes_[r][0], codes_[r][1]});
    } else {
      R::write(next_row_, target_.rows ? patch_.count(r) : 0, R::round(values));
    }
    next_row_ += target_.width;
  }

  QUERN_DEVICE void finish() const {
    if constexpr (fp8) {
      if (target_.columns && inside_) write_columns();
    }
    if (!target_.scale) return;
    // Floats that are not negative are ordered as their bits are.
    const unsigned largest = __reduce_max_sync(whole_warp, __float_as_uint(largest_));
    if (threadIdx.x % warp_size == 0 && largest > __float_as_uint(scale_.largest))
      atomicMax(reinterpret_cast<unsigned*>(&target_.scale->largest), largest);
  }

 private:
  QUERN_DEVICE uint32_t encode(const Values& values, int first) const {
    const auto pair = [&](int i) -> uint32_t {
      return __nv_cvt_float2_to_fp8x2({values[i] * scale_.factor, values[i + 1] * scale_.factor}, __NV_SATFINITE,
                                      std::is_same_v<Code, E4m3> ? __NV_E4M3 : __NV_E5M2);
    };
    return pair(first) | pair(first + 2) << 16U;
  }

  QUERN_DEVICE void write_columns() const {
#pragma unroll
    for (int c = 0; c < Patch::size; ++c) {
      // The first step takes two columns of two rows, so the compiler shares it between neighbours.
      const auto two_rows = [&](int r) {
        return __byte_perm(codes_[r][c / 4], codes_[r + 1][c / 4], c % 4 < 2 ? 0x5140 : 0x7362);
      };
      const auto four_rows = [&](int r) {
        return __byte_perm(two_rows(r), two_rows(r + 2), c % 2 == 0 ? 0x5410 : 0x7632);
      };
      __stwb(reinterpret_cast<uint2*>(target_.columns + (column_ + c) * target_.height + patch_.row),
             {four_rows(0), four_rows(4)});
    }
  }

  const Target& target_;
  const Patch& patch_;
  int64_t column_;
  Code* next_row_;
  bool inside_;
  Fp8Scale scale_;
  float largest_ = 0;
  std::array<std::array<uint32_t, 2>, Patch::size> codes_;
};

/// Blocks of `Patch::threads`, with the strips of a row of them next to each other.
inline unsigned strips_in(int64_t height, int64_t width) {
  return blocks_for(height, Patch::strip_rows) * blocks_for(width, Patch::strip_columns);
}

QUERN_DEVICE Patch own_patch(int64_t height, int64_t width) {
  const auto across = static_cast<unsigned>(ceil_div(width, Patch::strip_columns));
  return {int64_t{blockIdx.x / across} * Patch::strip_rows, int64_t{blockIdx.x % across} * Patch::strip_columns, height,
          width};
}

/// Whether a bf16 matrix's rows consist of whole runs.
template <class Byte>
bool has_whole_runs(const View<Byte>& x) {
  return x.dtype == DType::bf16 && reinterpret_cast<uintptr_t>(x.bytes) % 16 == 0 && x.shape[-1] % Patch::size == 0;
}

}  // namespace quern::cuda
