#pragma once

#include <quern/core/tensor.h>
#include <quern/nn/models/decoder_config.h>

namespace quern::nn {

/// The table that `rope` takes, made once for the longest sequence seen and shared by a model's layers.
class RotaryTable {
 public:
  explicit RotaryTable(RopeConfig config) : config_(std::move(config)) {}

  Tensor first(int64_t positions, Device device);

 private:
  RopeConfig config_;
  Tensor table_;
};

}  // namespace quern::nn
