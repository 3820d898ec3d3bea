#pragma once

#include <array>
#include <string_view>
#include <vector>

#include <quern/dist/world.h>

namespace quern::dist {

class Communicator;

/// From the outermost to the innermost, so that the heaviest traffic stays between neighbouring ranks.
/// A shard group spans the last two: `expert` tells which experts a rank has, and `expert_shard` which part of them.
enum class Axis : uint8_t { stage, replica, expert_shard, expert };
using Axes = std::vector<Axis>;

struct MeshShape {
  int pp = 1;
  int dp_replicate = 1;
  int ep = 1;
};

/// The world's ranks on a grid. The shard size is what the other axes leave.
class Mesh {
 public:
  Mesh(World world, const MeshShape& shape);

  const World& world() const { return world_; }
  /// The number of ranks along these axes, and this rank's place among them.
  int size(const Axes& axes) const;
  int index(const Axes& axes) const;
  /// The ranks that differ from this one only along these axes.
  std::vector<int> members(const Axes& axes) const;
  Communicator& group(const Axes& axes, std::string_view stream) const;

  /// Ranks along these axes get different samples.
  static Axes data_axes() { return {Axis::replica, Axis::expert_shard, Axis::expert}; }

 private:
  int coordinate(int rank, Axis axis) const;

  World world_;
  std::array<int, 4> sizes_{};
};

}  // namespace quern::dist
