#include <algorithm>

#include <quern/core/runtime/history.h>

namespace quern::runtime {
namespace {

void need(Mark mark, std::vector<Ticket>& needed) { needed[mark.stream] = std::max(needed[mark.stream], mark.ticket); }

}  // namespace

void History::add(const Access& access, Mark by, std::vector<Ticket>& needed) {
  split(access.end);
  if (access.write) {
    add_write(access, by, needed);
  } else {
    add_read(access, by, needed);
  }
}

History::Ranges::iterator History::split(const std::byte* at) {
  const auto next = ranges_.lower_bound(at);
  if (next == ranges_.begin()) return next;
  Range& before = std::prev(next)->second;
  if (before.end <= at) return next;
  const auto tail = ranges_.emplace_hint(next, at, before);
  before.end = at;
  return tail;
}

void History::add_read(const Access& access, Mark by, std::vector<Ticket>& needed) {
  auto range = split(access.begin);
  for (const std::byte* at = access.begin; at < access.end; at = range++->second.end) {
    if (range == ranges_.end() || range->first > at) {
      const std::byte* gap_end = range == ranges_.end() ? access.end : std::min(range->first, access.end);
      range = ranges_.emplace_hint(range, at, Range{.end = gap_end});
    }
    need(range->second.writer, needed);
    std::erase_if(range->second.readers, [&](Mark reader) { return reader.stream == by.stream; });
    range->second.readers.push_back(by);
  }
}

void History::add_write(const Access& access, Mark by, std::vector<Ticket>& needed) {
  auto range = split(access.begin);
  for (; range != ranges_.end() && range->first < access.end; range = ranges_.erase(range)) {
    need(range->second.writer, needed);
    for (const Mark reader : range->second.readers) need(reader, needed);
  }
  ranges_.emplace_hint(range, access.begin, Range{.end = access.end, .writer = by});
}

std::vector<Access> History::accesses() const {
  std::vector<Access> merged;
  for (const auto& [begin, range] : ranges_) {
    const bool write = range.writer.ticket != 0;
    if (!merged.empty() && merged.back().end == begin && merged.back().write == write) {
      merged.back().end = range.end;
    } else {
      merged.push_back({begin, range.end, write});
    }
  }
  return merged;
}

}  // namespace quern::runtime
