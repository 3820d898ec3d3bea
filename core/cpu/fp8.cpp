#include <algorithm>
#include <array>

#include <quern/core/cpu/floats.h>
#include <quern/core/cpu/fp8.h>
#include <quern/core/cpu/parallel.h>
#include <quern/core/kernels/elementwise.h>

namespace quern::cpu {
namespace {

struct Format {
  static constexpr int sign = 0x80;
  static constexpr int not_a_number = 0x7f;
  int mantissa_bits;
  int min_exponent;
  float max;

  static Format of(DType dtype) { return dtype == DType::e4m3 ? Format{3, -6, 448} : Format{2, -14, 57344}; }

  /// To the nearest, ties to even, and clipped.
  uint8_t encode(float x) const {
    if (std::isnan(x)) return not_a_number;
    const float magnitude = std::min(std::abs(x), max);
    const int exponent = std::max(std::ilogb(magnitude), min_exponent);
    const auto steps = static_cast<int>(std::nearbyint(std::ldexp(magnitude, mantissa_bits - exponent)));
    return (std::signbit(x) ? sign : 0) + (exponent - min_exponent) * (1 << mantissa_bits) + steps;
  }

  float decode(uint8_t code) const {
    const int magnitude = code % sign;
    if (magnitude == not_a_number) return NAN;
    const int binades = std::max(magnitude / (1 << mantissa_bits) - 1, 0);
    const auto steps = static_cast<float>(magnitude - binades * (1 << mantissa_bits));
    return std::ldexp(code >= sign ? -steps : steps, min_exponent + binades - mantissa_bits);
  }
};

/// `value(matrix, row, column)` is asked for all of [matrices, rows, columns].
template <class Value>
void write_codes(const Shape& shape, const Operand<Out>& y, Value value) {
  Fp8Scale& scale = *y.scale.data<Fp8Scale>();
  const Format format = Format::of(y.rows ? y.rows.dtype : y.columns.dtype);
  const int64_t height = round_up(shape[1], fp8_alignment);
  const int64_t width = round_up(shape[2], fp8_alignment);
  std::vector<float> largests(shape[0] * height, scale.largest);
  parallel_for(shape[0] * height, 8 * width, [&](int64_t begin, int64_t end) {
    for (int64_t line = begin; line < end; ++line) {
      const int64_t matrix = line / height;
      const int64_t row = line % height;
      for (int64_t column = 0; column < width; ++column) {
        const float x = row < shape[1] && column < shape[2] ? value(matrix, row, column) : 0;
        largests[line] = std::fmax(largests[line], std::abs(x));
        const uint8_t code = y.rows || y.columns ? format.encode(x * scale.factor) : 0;
        if (y.rows) y.rows.data<uint8_t>()[line * width + column] = code;
        if (y.columns) y.columns.data<uint8_t>()[(matrix * width + column) * height + row] = code;
      }
    }
  });
  scale.largest = largest(largests.data(), std::ssize(largests));
}

}  // namespace

Decoded::Decoded(const In& x, const In& scale) : view_(x) {
  if (!is_fp8(x.dtype)) return;
  std::array<float, 256> table{};
  for (size_t code = 0; code < table.size(); ++code)
    table[code] = Format::of(x.dtype).decode(code) * scale.data<Fp8Scale>()->inverse;
  values_.resize(x.numel());
  std::transform(x.data<uint8_t>(), x.data<uint8_t>() + x.numel(), values_.begin(),
                 [&](uint8_t code) { return table[code]; });
  view_ = {reinterpret_cast<const std::byte*>(values_.data()), DType::f32, x.shape, x.strides};
}

OperandOutput::OperandOutput(const Operand<Out>& operand, int64_t rows, int64_t width)
    : operand_(operand),
      rows_(rows),
      width_(width),
      copy_(operand.rows && operand.rows.dtype == DType::f32 ? 0 : rows * width),
      data_(copy_.empty() ? operand.rows.data<float>() : copy_.data()) {}

void OperandOutput::store() const {
  const auto& [rows, columns, scale] = operand_;
  const In values{reinterpret_cast<const std::byte*>(data_), DType::f32, {rows_, width_}, {width_, 1}};
  const bool plain = rows && !is_fp8(rows.dtype);
  if (plain && !copy_.empty()) copy(values, {rows.bytes, rows.dtype, values.shape, values.strides});
  if (!scale) return;
  // With groups, the operand has more rows than are in use.
  const int64_t all_rows = plain ? rows_ : std::max({rows_, rows ? rows.shape[0] : 0, columns ? columns.shape[1] : 0});
  write_codes({1, all_rows, width_}, plain ? Operand<Out>{.scale = scale} : operand_,
              [&](int64_t /*matrix*/, int64_t i, int64_t column) { return i < rows_ ? row(i)[column] : 0; });
}

void quantize(In x, In sources, int64_t divisor, Operand<Out> y) {
  const FloatInput input(x);
  const Shape& strides = input.view().strides;
  const bool stacked = x.shape.rank() == 3;
  const Shape shape{stacked ? x.shape[0] : 1, sources ? sources.numel() : x.shape[-2], x.shape[-1]};
  write_codes(shape, y, [&](int64_t matrix, int64_t row, int64_t column) {
    if (sources && sources.data<int32_t>()[row] < 0) return 0.F;
    const int64_t source = sources ? sources.data<int32_t>()[row] / divisor : row;
    return *input.at(matrix * strides[0] + source * strides[-2] + column);
  });
}

void quantize_loss_gradient(In logits, In targets, In losses, Operand<Out> y) {
  const FloatInput input(logits);
  write_codes(logits.shape.inserted(0, 1), y, [&](int64_t /*matrix*/, int64_t row, int64_t column) {
    const int32_t target = targets.data<int32_t>()[row];
    if (target < 0 || target >= logits.shape[1]) return 0.F;
    const float* scores = input.at(row * input.view().strides[0]);
    return math::exp(scores[column] - scores[target] - losses.data<float>()[row]) - (column == target ? 1.F : 0.F);
  });
}

void advance_scales(In applied, Out scales) {
  for (int64_t i = 0; i < scales.shape[0] * roles; ++i) {
    scales.data<Fp8Scale>()[i].advance(*applied.data<int32_t>() != 0, ceiling_of(static_cast<Role>(i % roles)));
  }
}

}  // namespace quern::cpu
