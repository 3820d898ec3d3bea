#include <algorithm>

#include <quern/trainers/data/record_list.h>
#include <quern/trainers/data/records.h>
#include <quern/trainers/data/text_file.h>

namespace quern::trainers {

RecordList::RecordList(std::vector<CachedGroup> groups) : groups_(std::move(groups)) {
  for (int64_t end = 0; const CachedGroup& group : groups_) ends_.push_back(end += group.tokens.index->documents());
}

RecordList::Place RecordList::locate(int64_t record) const {
  const auto end = std::ranges::upper_bound(ends_, record);
  const CachedGroup& group = groups_.at(end - ends_.begin());
  const MegatronIndex& index = group.tokens.index.value();
  const int64_t document = record - (*end - index.documents());
  const int64_t start = index.start_of(document);
  return {group, document, start, (index.start_of(document + 1) - start) / 2};
}

void RecordList::read(int64_t record, std::span<int32_t> ids, std::span<int32_t> targets) const {
  const Place place = locate(record);
  place.group.tokens.tokens.read(place.start, ids);
  place.group.tokens.tokens.read(place.start + place.length + 1, targets);
}

void RecordList::refuse(int64_t record, std::string_view reason) const {
  const Place place = locate(record);
  for (int64_t before = place.document; const DataFile& file : place.group.files) {
    const TextFile text(file.path);
    for_each_record(file.path, text.text(), {0, text.text().size()}, [&](std::string_view /*line*/) {
      if (before-- == 0) reject("{}", reason);
      return true;
    });
  }
  reject("{} has changed since it was tokenized; start again", place.group.files.back().path.string());
}

}  // namespace quern::trainers
