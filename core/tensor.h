#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include <quern/core/device.h>
#include <quern/core/dtype.h>
#include <quern/core/shape.h>

namespace quern {

class Storage;
class GradientSlot;
class Tape;

/// How autograd knows a tensor. Empty if no gradient is wanted for it.
struct Origin {
  std::shared_ptr<GradientSlot> slot;
  std::shared_ptr<Tape> tape;
};

/// A strided view of shared storage. Copies are cheap and alias the same elements.
/// The ops of <quern/autograd/ops.h> are differentiable; those of <quern/core/raw.h> are not.
class Tensor {
 public:
  /// An absent tensor, which converts to false.
  Tensor() = default;
  Tensor(std::shared_ptr<Storage> storage, DType dtype, const Shape& shape, const Shape& strides, int64_t offset);

  static Tensor empty(const Shape& shape, DType dtype = DType::f32, Device device = default_device());
  static Tensor full(const Shape& shape, double value, DType dtype = DType::f32, Device device = default_device());
  static Tensor zeros(const Shape& shape, DType dtype = DType::f32, Device device = default_device());
  /// Copies host values, in row-major order, without waiting for the device.
  static Tensor from(const std::vector<float>& values, const Shape& shape, Device device = default_device());
  static Tensor from_ints(const std::vector<int32_t>& values, const Shape& shape, Device device = default_device());
  static Tensor from_bytes(std::span<const std::byte> bytes, const Shape& shape, DType dtype,
                           Device device = default_device());

  explicit operator bool() const { return storage_ != nullptr; }
  const Shape& shape() const { return shape_; }
  const Shape& strides() const { return strides_; }
  int rank() const { return shape_.rank(); }
  int64_t size(int dim) const { return shape_[shape_.axis(dim)]; }
  int64_t numel() const { return shape_.numel(); }
  DType dtype() const { return dtype_; }
  int64_t byte_count() const { return numel() * size_of(dtype_); }
  Device device() const;
  bool is_contiguous() const { return is_row_major(shape_, strides_); }

  /// These wait for the launch that wrote the tensor, and for nothing later. A capture refuses them.
  std::vector<float> values() const;
  std::vector<int32_t> ints() const;
  std::vector<std::byte> bytes() const;
  float item() const;

  /// Hands the values to `callback` once they exist, without waiting; in a graph, on every replay.
  /// The callback runs on another thread and must not use tensors. This throws if an earlier launch has failed by now.
  void when_ready(std::function<void(std::span<const float>)> callback) const;

  const std::shared_ptr<Storage>& storage() const;
  /// Of the first element in the storage, counted in elements.
  int64_t offset() const { return offset_; }
  const Origin& origin() const { return origin_; }
  Tensor with_origin(Origin origin) const;

 private:
  std::shared_ptr<Storage> storage_;
  Origin origin_;
  Shape shape_;
  Shape strides_;
  int64_t offset_ = 0;
  DType dtype_ = DType::f32;
};

using Tensors = std::vector<Tensor>;

/// Such as "bf16[4, 128]".
std::string to_string(const Tensor& tensor);

}  // namespace quern

template <>
struct fmt::formatter<quern::Tensor> : quern::FormatsAsString {};
