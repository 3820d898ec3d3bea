// Random draws are counter-based: each is a function of the seed, the chain of module calls that it is made in, the
// step and the sample. Recomputation, replay, interleaving and the number of ranks therefore change none of them.
#pragma once

#include <string_view>

#include <quern/core/tensor.h>

namespace quern {

/// Restarts the current pass's draws.
void set_seed(uint64_t seed);

/// Standard normal, and uniform in (0, 1), in f32.
Tensor randn(const Shape& shape, Device device = default_device());
Tensor rand(const Shape& shape, Device device = default_device());

/// The same on every machine.
uint64_t key_of(std::string_view name);

/// What a random kernel needs to fill a tensor whose first dimension runs over the microbatch's samples.
struct Draw {
  uint64_t key = 0;
  int64_t offset = 0;
  Tensor step;
};
Draw next_draw(int64_t elements);

}  // namespace quern
