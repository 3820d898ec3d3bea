#pragma once

#include <quern/dist/world.h>

namespace quern::trainers {

/// Bytes that cross one rank's link in the busier direction, with collectives run as rings.
struct Traffic {
  double gathers = 0;
  double reductions = 0;
  double all_to_all = 0;
  double pipeline = 0;
};

/// This process as `rank` of `size`, on Device::cuda. Its collectives move nothing, and add their bytes to `traffic`,
/// which must outlive the world.
dist::World counting_world(int rank, int size, Traffic& traffic);

}  // namespace quern::trainers
