#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <string_view>

#include <quern/core/error.h>

namespace quern {

/// The two FP8 types exist only between the kernels of a matrix product. No op takes or gives them.
enum class DType : uint8_t { f32, bf16, i32, e4m3, e5m2 };

constexpr bool is_floating(DType dtype) { return dtype == DType::f32 || dtype == DType::bf16; }
constexpr bool is_fp8(DType dtype) { return dtype == DType::e4m3 || dtype == DType::e5m2; }
constexpr int64_t size_of(DType dtype) { return is_fp8(dtype) ? 1 : dtype == DType::bf16 ? 2 : 4; }

constexpr std::string_view to_string(DType dtype) {
  return std::array{"f32", "bf16", "i32", "e4m3", "e5m2"}[static_cast<size_t>(dtype)];
}

/// A bfloat16 as the host sees it: the upper half of a float, rounded to nearest even.
struct BFloat16 {
  uint16_t bits = 0;

  BFloat16() = default;
  explicit constexpr BFloat16(float value) {
    const auto word = std::bit_cast<uint32_t>(value);
    const bool nan = (word & 0x7fffffffU) > 0x7f800000U;
    bits = static_cast<uint16_t>(nan ? 0x7fffU : (word + 0x7fffU + ((word >> 16U) & 1U)) >> 16U);
  }
  explicit constexpr operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16U); }
};

}  // namespace quern

template <>
struct fmt::formatter<quern::DType> : quern::FormatsAsString {};
