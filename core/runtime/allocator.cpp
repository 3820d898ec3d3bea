#include <algorithm>

#include <quern/core/portable.h>
#include <quern/core/runtime/allocator.h>

namespace quern::runtime {
namespace {

constexpr int64_t alignment = 256;
constexpr int64_t mib = 1 << 20;

/// Small tensors are often long-lived, and must not split the segments that activations need whole.
int64_t size_class(int64_t bytes) { return bytes <= mib ? -1 : -2; }

int64_t segment_size(int64_t bytes) {
  if (bytes <= mib) return 2 * mib;
  return bytes < 10 * mib ? 20 * mib : round_up(bytes, 2 * mib);
}

}  // namespace

bool Allocator::Segment::pinned() const {
  return std::ranges::any_of(pins, [](const auto& pin) { return !pin.expired(); });
}

void Allocator::Segment::add_hole(int64_t offset, int64_t size) {
  holes[offset] = size;
  pool->emplace(size, id, offset);
}

int64_t Allocator::Segment::remove_hole(int64_t offset) {
  const int64_t size = holes.extract(offset).mapped();
  pool->erase({size, id, offset});
  return size;
}

int64_t Allocator::Segment::footprint(int64_t request) const { return exact ? request : round_up(request, alignment); }

std::byte* Allocator::allocate(int64_t bytes, int stream) {
  const bool exact = settings().exact_allocations;
  Pool& pool = pools_[{stream, exact ? bytes : size_class(bytes)}];
  for (auto hole = pool.lower_bound({bytes, 0, 0}); hole != pool.end(); ++hole) {
    const auto [size, id, offset] = *hole;
    if (Segment& segment = segments_.at(id); !segment.pinned()) return take(segment, offset, bytes);
  }
  Segment* segment = add_segment(bytes, pool, exact);
  return segment != nullptr ? take(*segment, 0, bytes) : nullptr;
}

Allocator::Segment* Allocator::add_segment(int64_t request, Pool& pool, bool exact) {
  const int64_t bytes = exact ? request : segment_size(request);
  std::byte* base = backend_.allocate(bytes);
  if (base == nullptr) return nullptr;
  const int64_t id = ++stats_.device_allocations;
  stats_.reserved += bytes;
  Segment& segment = segments_[id] = {.id = id, .base = base, .bytes = bytes, .pool = &pool, .exact = exact};
  segment.add_hole(0, bytes);
  return by_address_[base] = &segment;
}

std::byte* Allocator::take(Segment& segment, int64_t offset, int64_t request) {
  const int64_t size = segment.footprint(request);
  const int64_t rest = segment.remove_hole(offset) - size;
  if (rest > 0) segment.add_hole(offset + size, rest);
  stats_.used += size;
  stats_.peak = std::max(stats_.peak, stats_.used);
  return segment.base + offset;
}

Allocator::Segment& Allocator::segment_of(const std::byte* memory) {
  return *std::prev(by_address_.upper_bound(memory))->second;
}

void Allocator::free(std::byte* memory, int64_t bytes) {
  Segment& segment = segment_of(memory);
  int64_t offset = memory - segment.base;
  int64_t size = segment.footprint(bytes);
  stats_.used -= size;

  if (segment.holes.contains(offset + size)) size += segment.remove_hole(offset + size);
  if (const auto next = segment.holes.lower_bound(offset); next != segment.holes.begin()) {
    const auto [before, before_size] = *std::prev(next);
    if (before + before_size == offset) {
      offset = before;
      size += segment.remove_hole(before);
    }
  }
  segment.add_hole(offset, size);
}

void Allocator::trim() {
  for (auto entry = segments_.begin(); entry != segments_.end();) {
    Segment& segment = entry->second;
    if (segment.pinned() || segment.holes.empty() || segment.holes.begin()->second != segment.bytes) {
      ++entry;
      continue;
    }
    segment.remove_hole(0);
    by_address_.erase(segment.base);
    backend_.release(segment.base);
    stats_.reserved -= segment.bytes;
    entry = segments_.erase(entry);
  }
}

std::shared_ptr<void> Allocator::pin(std::span<const Access> accesses) {
  auto pin = std::make_shared<char>();
  for (const Access& access : accesses) {
    for (const std::byte* at = access.begin; at < access.end;) {
      Segment& segment = segment_of(at);
      std::erase_if(segment.pins, [&](const auto& other) { return other.expired() || other.lock() == pin; });
      segment.pins.emplace_back(pin);
      at = segment.base + segment.bytes;
    }
  }
  return pin;
}

bool Allocator::is_pinned(const std::byte* memory) { return segment_of(memory).pinned(); }

}  // namespace quern::runtime
