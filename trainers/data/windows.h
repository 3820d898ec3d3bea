#pragma once

#include <memory>

#include <quern/trainers/data/samples.h>
#include <quern/trainers/data/token_stream.h>

namespace quern::trainers {

/// The tokens [begin, end) of a stream, cut into windows.
class Windows : public Source {
 public:
  Windows(std::shared_ptr<const TokenStream> stream, int64_t begin, int64_t end, const DataConfig& data)
      : stream_(std::move(stream)),
        begin_(begin),
        end_(end),
        length_(data.seq_len),
        masked_(data.document_mask.value_or(false)) {}

  int64_t size() const override { return (tokens() - 1) / length_; }
  int64_t tokens() const override { return end_ - begin_; }
  bool is_masked() const override { return masked_; }
  void read(int64_t index, std::optional<uint64_t> epoch_key, const Row& row) const override;

 private:
  std::shared_ptr<const TokenStream> stream_;
  int64_t begin_;
  int64_t end_;
  int64_t length_;
  bool masked_;
};

}  // namespace quern::trainers
