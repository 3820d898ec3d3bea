#include <algorithm>
#include <map>
#include <numeric>

#include <quern/core/kernels/philox.h>
#include <quern/trainers/data/packs.h>
#include <quern/trainers/data/permutation.h>

namespace quern::trainers {
namespace {

constexpr uint64_t packing_salt = 0x7061636b;

}  // namespace

Packs::Packs(std::shared_ptr<const RecordList> records, int64_t begin, int64_t end, const DataConfig& data,
             std::optional<uint64_t> seed)
    : records_(std::move(records)),
      begin_(begin),
      seq_len_(data.seq_len),
      masked_(data.document_mask.value_or(true)),
      nexts_(end - begin, none) {
  // In the order of the files, so that an error names the first record that is too long.
  std::vector<int32_t> lengths(end - begin);
  for (int64_t i = 0; i < end - begin; ++i) lengths[i] = static_cast<int32_t>(admit(begin + i, data.overlong));

  const uint64_t key = derive_key(seed.value_or(0), packing_salt);
  std::multimap<int64_t, int64_t> last_by_room;
  for (int64_t turn = 0; turn < end - begin; ++turn) {
    const int64_t i = seed ? permute(turn, end - begin, key) : turn;
    if (lengths[i] == 0) continue;
    int64_t room = seq_len_;
    if (const auto best = last_by_room.lower_bound(lengths[i]); best != last_by_room.end()) {
      room = best->first;
      nexts_[best->second] = begin + i;
      last_by_room.erase(best);
    } else {
      firsts_.push_back(begin + i);
    }
    if (!seed) last_by_room.clear();
    if (room > lengths[i]) last_by_room.emplace(room - lengths[i], i);
    tokens_ += lengths[i];
  }
}

int64_t Packs::admit(int64_t record, Overlong overlong) {
  const int64_t length = records_->length(record);
  if (length > seq_len_) {
    if (overlong == Overlong::error) {
      records_->refuse(record, fmt::format("the record has {} tokens, but data.seq_len is {}; raise it, or set "
                                           "data.overlong to truncate or drop",
                                           length, seq_len_));
    }
    const bool kept = overlong == Overlong::truncate && is_scored(record, seq_len_);
    ++(kept ? truncated_ : dropped_);
    if (!kept) return 0;
  }
  has_targets_ = has_targets_ || is_scored(record, std::min(length, seq_len_));
  return std::min(length, seq_len_);
}

bool Packs::is_scored(int64_t record, int64_t length) const {
  std::vector<int32_t> targets(length - 1);
  records_->read(record, {}, targets);
  return std::ranges::count(targets, unscored) < length - 1;
}

void Packs::read(int64_t index, std::optional<uint64_t> /*epoch_key*/, const Row& row) const {
  int64_t at = 0;
  for (int64_t record = firsts_[index]; record != none; record = nexts_[record - begin_]) {
    const int64_t length = std::min(records_->length(record), seq_len_);
    records_->read(record, row.inputs.subspan(at, length), row.targets.subspan(at, length - 1));
    if (masked_) std::iota(row.positions.begin() + at, row.positions.begin() + at + length, 0);
    at += length;
  }
}

}  // namespace quern::trainers
