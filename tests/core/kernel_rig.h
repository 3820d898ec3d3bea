#pragma once

#include <functional>
#include <limits>
#include <optional>
#include <ostream>
#include <string>
#include <vector>

#include <quern/core/kernels/optimizer.h>

#include "numerics.h"

namespace quern::testing {

/// Makes a kernel's operands. Every rig gives the same values in the same order, and sets each tensor among guard
/// elements, which spoil the result if they are read and are checked for having been written.
class Rig {
 public:
  /// Each tensor starts `shift` elements after an aligned address.
  explicit Rig(Device device = default_device(), DType dtype = DType::f32, int64_t shift = 0)
      : device_(device), dtype_(dtype), shift_(shift) {}

  struct Options {
    std::optional<DType> dtype;  ///< the rig's if absent
    int64_t padding = 0;         ///< guard elements after each row
    Distribution distribution{.spread = 1};
  };

  Tensor input(const Shape& shape) { return input(shape, {}); }
  Tensor input(const Shape& shape, const Options& options) {
    return holding(random_values(shape, ++seed_, options.distribution), options);
  }
  Tensor ids(const Shape& shape, int32_t low, int32_t high) {
    return holding(random_ids(shape, ++seed_, low, high), {.dtype = DType::i32});
  }

  /// NaN, or -1, until it is written.
  Tensor output(const Shape& shape) { return output(shape, {}); }
  Tensor output(const Shape& shape, const Options& options) {
    Tensor x = place(shape, options);
    raw::fill(x, is_floating(x.dtype()) ? std::numeric_limits<double>::quiet_NaN() : -1);
    return x;
  }

  Tensor holding(const Tensor& values, const Options& options) {
    Tensor x = place(values.shape(), options);
    raw::copy(raw::move_to(values, device_), x);
    return x;
  }

  /// Overwrites every tensor that the rig made.
  ::testing::AssertionResult guards_are_intact() const {
    for (size_t i = 0; i < views_.size(); ++i) {
      raw::fill(views_[i], guard);
      const Tensor& buffer = buffers_[i];
      if (buffer.bytes() != Tensor::full(buffer.shape(), guard, buffer.dtype(), Device::cpu).bytes()) {
        return ::testing::AssertionFailure() << fmt::format("a write landed outside operand {}, {}", i, views_[i]);
      }
    }
    return ::testing::AssertionSuccess();
  }

 private:
  static constexpr double guard = 0x1p20;
  static constexpr int64_t margin = 128;

  Tensor place(const Shape& shape, const Options& options) {
    const Shape padded = shape.with(-1, shape[-1] + options.padding);
    const int64_t first = margin + shift_;
    buffers_.push_back(Tensor::full({first + padded.numel() + margin}, guard, options.dtype.value_or(dtype_), device_));
    const Tensor inside = raw::reshape(raw::slice(buffers_.back(), 0, first, first + padded.numel()), padded);
    return views_.emplace_back(raw::slice(inside, -1, 0, shape[-1]));
  }

  Device device_;
  DType dtype_;
  int64_t shift_;
  uint64_t seed_ = 0;
  Tensors buffers_;
  Tensors views_;
};

inline Tensor tensor_of(const UpdateState& state) {
  return Tensor::from_bytes(std::as_bytes(std::span(&state, 1)), {sizeof(state) / 4}, DType::i32);
}

struct KernelCase {
  std::string name;
  std::function<Tensors(Rig&)> run;  ///< launches kernels and returns what they wrote
  /// On the GPU it takes aligned bf16 alone, and rounds probabilities, their gradients and each head's share of a sum.
  bool cudnn = false;
};

inline std::ostream& operator<<(std::ostream& out, const KernelCase& test) { return out << test.name; }

std::vector<KernelCase> kernel_cases();

}  // namespace quern::testing
