#pragma once

#include <map>
#include <vector>

#include <quern/core/launch.h>
#include <quern/core/runtime/backend.h>

namespace quern::runtime {

/// One launch. Ticket 0 stands for none.
struct Mark {
  int stream = 0;
  Ticket ticket = 0;
};

/// For each range of bytes, its last writer and each stream's last reader since. It is kept by address and not by
/// tensor, so it outlives a free, and two views of one flat buffer do not wait for each other.
class History {
 public:
  /// Notes `access` by launch `by`, and raises `needed[stream]` to each launch that must come first.
  void add(const Access& access, Mark by, std::vector<Ticket>& needed);

  /// Everything touched so far, with neighbours merged.
  std::vector<Access> accesses() const;

 private:
  struct Range {
    const std::byte* end = nullptr;
    Mark writer;
    std::vector<Mark> readers;
  };
  using Ranges = std::map<const std::byte*, Range>;

  /// Makes `at` a boundary, and returns the first range from there on.
  Ranges::iterator split(const std::byte* at);
  void add_read(const Access& access, Mark by, std::vector<Ticket>& needed);
  void add_write(const Access& access, Mark by, std::vector<Ticket>& needed);

  Ranges ranges_;
};

}  // namespace quern::runtime
