#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include <quern/trainers/data/cache.h>

namespace quern::trainers {

/// The tokenized records of several files, numbered in order.
class RecordList {
 public:
  explicit RecordList(std::vector<CachedGroup> groups);

  int64_t size() const { return ends_.back(); }
  int64_t length(int64_t record) const { return locate(record).length; }
  /// Copies the record's first ids, and its labels from the second on, each of which is the target of the id before.
  void read(int64_t record, std::span<int32_t> ids, std::span<int32_t> targets) const;

  /// Throws an InputError that gives the record's file and line, which takes a pass over the text.
  [[noreturn]] void refuse(int64_t record, std::string_view reason) const;

 private:
  struct Place {
    const CachedGroup& group;
    int64_t document;
    int64_t start;
    int64_t length;
  };
  Place locate(int64_t record) const;

  std::vector<CachedGroup> groups_;
  std::vector<int64_t> ends_;
};

}  // namespace quern::trainers
