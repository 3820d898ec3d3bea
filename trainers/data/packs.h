#pragma once

#include <memory>
#include <vector>

#include <quern/trainers/data/record_list.h>
#include <quern/trainers/data/samples.h>

namespace quern::trainers {

/// The records [begin, end) of a list, packed whole into samples.
class Packs : public Source {
 public:
  /// With a seed, the records are shuffled and each joins the sample that it fills best. Without one, they stay in
  /// order. A record that is too long goes as `data.overlong` says.
  Packs(std::shared_ptr<const RecordList> records, int64_t begin, int64_t end, const DataConfig& data,
        std::optional<uint64_t> seed);

  int64_t size() const override { return std::ssize(firsts_); }
  int64_t tokens() const override { return tokens_; }
  bool is_masked() const override { return masked_; }
  void read(int64_t index, std::optional<uint64_t> epoch_key, const Row& row) const override;

  int64_t truncated() const { return truncated_; }
  int64_t dropped() const { return dropped_; }
  bool has_targets() const { return has_targets_; }

 private:
  static constexpr int64_t none = -1;

  /// How many of the record's tokens are kept.
  int64_t admit(int64_t record, Overlong overlong);
  bool is_scored(int64_t record, int64_t length) const;

  std::shared_ptr<const RecordList> records_;
  int64_t begin_;
  int64_t seq_len_;
  bool masked_;
  std::vector<int64_t> firsts_;  ///< each sample's first record
  std::vector<int64_t> nexts_;   ///< for each record from `begin_` on, the next in its sample
  int64_t tokens_ = 0;
  int64_t truncated_ = 0;
  int64_t dropped_ = 0;
  bool has_targets_ = false;
};

}  // namespace quern::trainers
