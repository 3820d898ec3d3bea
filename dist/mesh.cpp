#include <algorithm>
#include <utility>

#include <quern/dist/comm/transport.h>
#include <quern/dist/mesh.h>

namespace quern::dist {

Mesh::Mesh(World world, const MeshShape& shape) : world_(std::move(world)) {
  const int64_t fixed = int64_t{shape.pp} * shape.dp_replicate * shape.ep;
  if (std::min({shape.pp, shape.dp_replicate, shape.ep}) < 1 || world_.size() % fixed != 0) {
    reject("pp {} times dp_replicate {} times ep {} must divide the number of ranks, {}", shape.pp, shape.dp_replicate,
           shape.ep, world_.size());
  }
  sizes_ = {shape.pp, shape.dp_replicate, static_cast<int>(world_.size() / fixed), shape.ep};
}

int Mesh::coordinate(int rank, Axis axis) const {
  const auto position = std::to_underlying(axis);
  for (size_t inner = position + 1; inner < sizes_.size(); ++inner) rank /= sizes_[inner];
  return rank % sizes_[position];
}

int Mesh::size(const Axes& axes) const {
  int count = 1;
  for (const Axis axis : axes) count *= sizes_[std::to_underlying(axis)];
  return count;
}

int Mesh::index(const Axes& axes) const {
  const std::vector<int> ranks = members(axes);
  return static_cast<int>(std::ranges::find(ranks, world_.rank()) - ranks.begin());
}

std::vector<int> Mesh::members(const Axes& axes) const {
  constexpr std::array all{Axis::stage, Axis::replica, Axis::expert_shard, Axis::expert};
  std::vector<int> ranks;
  for (int rank = 0; rank < world_.size(); ++rank) {
    const auto agrees = [&](Axis axis) {
      return std::ranges::contains(axes, axis) || coordinate(rank, axis) == coordinate(world_.rank(), axis);
    };
    if (std::ranges::all_of(all, agrees)) ranks.push_back(rank);
  }
  return ranks;
}

Communicator& Mesh::group(const Axes& axes, std::string_view stream) const {
  return world_.transport().group(members(axes), stream);
}

}  // namespace quern::dist
