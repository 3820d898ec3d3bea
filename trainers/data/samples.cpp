#include <algorithm>

#include <quern/core/kernels/philox.h>
#include <quern/trainers/data/dataset.h>
#include <quern/trainers/data/permutation.h>
#include <quern/trainers/data/token_stream.h>

namespace quern::trainers {
namespace {

/// Keeps the data's order independent of all else that the seed decides.
constexpr uint64_t data_salt = 0x64617461;

}  // namespace

Samples::Samples(std::shared_ptr<const TokenStream> stream, const Options& options)
    : stream_(std::move(stream)), options_(options) {
  require(options.seq_len > 0 && tokens() > options.seq_len, "{} tokens do not fill a sample of {}", tokens(),
          options.seq_len);
}

int64_t Samples::start_of(int64_t sample) const {
  const int64_t length = options_.seq_len;
  if (options_.order != Order::shuffled) return sample % size() * length;
  const uint64_t epoch_key = derive_key(derive_key(options_.seed, data_salt), sample / size());
  const auto offset = static_cast<int64_t>(derive_key(epoch_key, 0) % length);
  const int64_t window = permute(sample % size(), size(), derive_key(epoch_key, 1));
  // A last window that the offset pushes over the end stops there, so that every epoch has as many samples.
  return std::min(offset + (window * length), tokens() - 1 - length);
}

void Samples::read(int64_t first, int64_t count, HostBatch& batch) const {
  require(first >= 0 && count >= 0, "cannot read {} samples from {} on", count, first);
  const int64_t length = options_.seq_len;
  batch.inputs.resize(count * length);
  batch.targets.resize(count * length);
  for (int64_t row = 0; row < count; ++row) {
    const auto inputs = std::span(batch.inputs).subspan(row * length, length);
    const auto targets = std::span(batch.targets).subspan(row * length, length);
    if (options_.order == Order::once && first + row >= size()) {
      std::ranges::fill(inputs, 0);
      std::ranges::fill(targets, unscored);
      continue;
    }
    const int64_t start = options_.begin + start_of(first + row);
    stream_->read(start, inputs);
    std::ranges::copy(inputs.subspan(1), targets.begin());
    stream_->read(start + length, targets.last(1));
  }
}

}  // namespace quern::trainers
