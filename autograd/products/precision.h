// Whether a weight's products run in FP8, and the operands that follow from that. Ops are written once, against this.
#pragma once

#include <array>
#include <memory>
#include <unordered_map>

#include <quern/core/kernels/operand.h>

namespace quern {

using Factor = Operand<Tensor>;

/// Which ways a matrix will be multiplied: as it is, or transposed.
struct Ways {
  bool rows = false;
  bool columns = false;
};

/// One weight's part of Fp8Weights.
struct Fp8Weight {
  Shape shape;
  Tensor scales;      ///< f32 [roles, 4]
  bool kept = false;  ///< its FP8 copies stay until it changes; a sharded one is converted at each use
  Factor copies;
  std::array<int64_t, 3> copied_at{};  ///< see Projection::factor
};

/// A weight's input, whose copies were written by the kernel that made it.
struct Fp8Offer {
  const Fp8Weight* weight = nullptr;
  Tensor x;
  int64_t version = 0;
  Factor copies;
};

struct Fp8Weights {
  /// Products still run in the model's dtype, and only measure their operands.
  bool calibrating = true;
  std::unordered_map<const Storage*, std::shared_ptr<Fp8Weight>> by_storage;
  mutable Fp8Offer offer;  ///< only the latest, so that those which nobody takes cannot pile up
};

class Precision {
 public:
  /// That of the operands themselves.
  Precision() = default;
  /// What the current pass has for this weight. Evaluation never uses FP8.
  explicit Precision(const Tensor& weight);

  explicit operator bool() const { return weight_ != nullptr; }
  bool is_fp8() const { return fp8_; }
  Fp8Weight* weight() const { return weight_.get(); }

  /// Room for a kernel to write an operand. `plain` gives a matrix of that shape, and is called unless this is FP8.
  Factor room(Role role, const Shape& shape, Ways ways, const std::function<Tensor()>& plain) const;
  /// Of a matrix, or a stack of them.
  Factor prepare(Role role, const Tensor& x, Ways ways) const;
  /// Spares the next `prepare` of an input its work, if that is of this matrix, unchanged.
  void offer(const Tensor& x, const Factor& copies) const;

 private:
  std::shared_ptr<Fp8Weight> weight_;
  bool fp8_ = false;
};

Factor transposed(const Factor& x);
/// y = a b' + bias + addend, off the tape. With `starts`, see the kernel `product`.
void multiply(const Factor& a, const Factor& b, const Tensor& y, const Tensor& addend = {}, const Tensor& bias = {},
              const Tensor& starts = {});

}  // namespace quern
