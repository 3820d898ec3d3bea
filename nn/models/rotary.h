#pragma once

#include <quern/nn/models/decoder_config.h>
#include <quern/nn/models/sublayer.h>

namespace quern::nn {

/// The table that `rope` takes, made once for the longest sequence seen and shared by a model's layers.
class RotaryTable {
 public:
  explicit RotaryTable(RopeConfig config) : config_(std::move(config)) {}

  /// For x[batch, seq, ...].
  Tensor angles(const Tensor& x, const Context& context);

 private:
  Tensor first(int64_t positions, Device device);

  RopeConfig config_;
  Tensor table_;
};

}  // namespace quern::nn
