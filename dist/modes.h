#pragma once

#include <cstdint>

namespace quern::dist {

/// What is sharded: nothing; master weights and optimizer state; gradients too; the compute copy of the weights too.
enum class Strategy : uint8_t { no_shard, optim, optim_grads, optim_grads_params };

enum class GraphMode : uint8_t {
  automatic,  ///< the fastest of the others that is safe, with no cut but at hooks
  step,       ///< the whole step is one graph
  layer,      ///< the same capture, cut at every block and wherever a hook must run on the host
  none,
};

}  // namespace quern::dist
