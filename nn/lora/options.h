#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace quern::nn {

struct LoraOptions {
  int64_t r = 8;
  std::optional<double> alpha;  ///< the adapters' products are scaled by alpha / r; by default it is r
  double dropout = 0;           ///< of the adapters' input
  /// Each is the end of a projection's path, such as "q_proj" or "0.mlp.up_proj", or is "all-linear" for all.
  /// By default, the projections that make attention's queries and values.
  std::vector<std::string> target_modules;
};

}  // namespace quern::nn
