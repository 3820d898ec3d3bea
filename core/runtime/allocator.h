#pragma once

#include <map>
#include <memory>
#include <set>
#include <span>
#include <tuple>
#include <vector>

#include <quern/core/launch.h>
#include <quern/core/runtime/backend.h>

namespace quern::runtime {

/// Caches device memory in a pool for each stream. It never waits: a freed block is handed out again at once, and
/// the door's history orders its new users after its old ones.
class Allocator {
 public:
  explicit Allocator(Backend& backend) : backend_(backend) {}

  /// Null when the device is full.
  std::byte* allocate(int64_t bytes, int stream);
  void free(std::byte* memory, int64_t bytes);
  /// Gives unused segments back to the device, which must be idle.
  void trim();

  /// Hands out nothing from the segments that `accesses` touch while the result lives. A graph holds one.
  std::shared_ptr<void> pin(std::span<const Access> accesses);
  bool is_pinned(const std::byte* memory);

  MemoryStats& stats() { return stats_; }

 private:
  /// Size, then segment and offset: the best fit comes first, and addresses decide nothing.
  using Pool = std::set<std::tuple<int64_t, int64_t, int64_t>>;

  struct Segment {
    int64_t id = 0;
    std::byte* base = nullptr;
    int64_t bytes = 0;
    Pool* pool = nullptr;
    bool exact = false;
    std::map<int64_t, int64_t> holes;  ///< offset to size
    std::vector<std::weak_ptr<void>> pins;

    bool pinned() const;
    void add_hole(int64_t offset, int64_t size);
    int64_t remove_hole(int64_t offset);
    int64_t footprint(int64_t request) const;
  };

  Segment* add_segment(int64_t request, Pool& pool, bool exact);
  Segment& segment_of(const std::byte* memory);
  std::byte* take(Segment& segment, int64_t offset, int64_t request);

  Backend& backend_;
  std::map<std::tuple<int, int64_t>, Pool> pools_;  ///< by stream and size class
  std::map<int64_t, Segment> segments_;
  std::map<const std::byte*, Segment*> by_address_;
  MemoryStats stats_;
};

}  // namespace quern::runtime
