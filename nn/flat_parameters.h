#pragma once

#include <quern/nn/parameter.h>

namespace quern::nn {

struct Placement {
  Device device = default_device();
  DType dtype = DType::f32;  ///< of the maths; master weights and gradients are always f32
  uint64_t seed = 0;
};

/// Which part of a flat buffer this process keeps.
struct Split {
  int64_t index = 0;
  int64_t count = 1;
  bool counted = true;  ///< see Shard
  /// Whether the whole compute copy, or gradient, stays in memory with the shard as a view of it.
  bool keeps_values = true;
  bool keeps_gradients = true;
  bool absent = false;  ///< the parameters live on other processes alone
};

/// Gives memory to parameters that are all trainable or all frozen, as views of a few flat buffers. Matrices come
/// first, in the order given, so that neighbours share one product and an optimizer needs few launches.
class FlatParameters {
 public:
  FlatParameters(Parameters parameters, const Placement& placement, const Split& split,
                 const std::shared_ptr<Store>& store);

  const Parameters& parameters() const { return parameters_; }
  bool trainable() const { return parameters_.front().trainable(); }
  /// Of a whole buffer, padding included.
  int64_t size() const { return size_; }
  /// This process's part of a whole buffer.
  Tensor own_part(const Tensor& whole) const;

  const Tensor& value_shard() const { return value_shard_; }
  const Tensor& gradient_shard() const { return gradient_shard_; }
  /// Absent unless kept.
  const Tensor& kept_values() const { return kept_values_; }
  const Tensor& kept_gradients() const { return kept_gradients_; }

  /// Makes every parameter's value, or gradient, a view of `whole`; or, if that is absent, an error to touch.
  void bind_values(const Tensor& whole) const;
  void bind_gradients(const Tensor& whole) const;
  bool any_gradient_written() const;
  void set_gradients_written(bool written) const;
  /// Zeroes the bound gradients that backward has not written.
  void complete_gradients() const;
  /// Changes whenever a parameter is updated or assigned.
  int64_t version() const;

 private:
  void place(size_t index, const Placement& placement, const Tensor& master, const Split& split) const;
  void bind(Tensor Parameter::State::* view, const Tensor& whole) const;

  Parameters parameters_;
  std::vector<int64_t> offsets_;
  int64_t size_ = 0;
  int64_t own_begin_ = 0;
  int64_t own_end_ = 0;
  Tensor value_shard_;
  Tensor gradient_shard_;
  Tensor kept_values_;
  Tensor kept_gradients_;
};

/// Gives parameters of any kind memory that is never sharded, and so needs no further care.
void place_whole(const Parameters& parameters, const Placement& placement, const std::shared_ptr<Store>& store,
                 bool counted = true);

}  // namespace quern::nn
