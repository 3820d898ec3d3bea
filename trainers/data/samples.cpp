#include <algorithm>
#include <cmath>
#include <limits>

#include <quern/core/error.h>
#include <quern/core/kernels/philox.h>
#include <quern/trainers/data/permutation.h>
#include <quern/trainers/data/samples.h>

namespace quern::trainers {
namespace {

/// Keeps the data's order independent of all else that the seed decides.
constexpr uint64_t data_salt = 0x64617461;

/// How many of the first `count` samples go to a source that gets `weight` in every `total`.
int64_t share_of(int64_t count, int64_t weight, int64_t total) {
  return static_cast<int64_t>((static_cast<__int128_t>(count) * weight + total / 2) / total);
}

}  // namespace

Samples::Samples(const std::vector<Share>& shares, int64_t seq_len, Order order, uint64_t seed)
    : seq_len_(seq_len), order_(order), seed_(derive_key(seed, data_salt)) {
  // Weights become whole numbers. With `once` they are the counts of samples, so the scarcest source sets the scale.
  // Else a power of two does, which keeps the ratios of whole weights exact.
  double scale = std::exp2(44 - std::ilogb(std::ranges::max(shares, {}, &Share::weight).weight));
  if (order == Order::once) {
    scale = std::numeric_limits<double>::max();
    for (const auto& [source, weight] : shares) scale = std::min(scale, static_cast<double>(source->size()) / weight);
  }
  for (const auto& [source, weight] : shares) {
    require(source->size() > 0, "a source of data has no samples");
    parts_.push_back({source, std::max<int64_t>(std::llround(weight * scale), 1)});
    total_weight_ += parts_.back().weight;
    size_ += order == Order::once ? parts_.back().weight : source->size();
  }
}

int64_t Samples::tokens() const {
  int64_t tokens = 0;
  for (const Part& part : parts_) tokens += part.source->tokens();
  return tokens;
}

// Each source in turn takes its evenly spread share of the samples that those before it left.
void Samples::read(int64_t sample, const Row& row) const {
  int64_t total = total_weight_;
  for (uint64_t key = seed_; const auto& [source, weight] : parts_) {
    const int64_t taken = share_of(sample, weight, total);
    if (share_of(sample + 1, weight, total) > taken) {
      const int64_t index = taken % source->size();
      std::optional<uint64_t> epoch_key;
      if (order_ == Order::shuffled) epoch_key = derive_key(key, taken / source->size());
      source->read(epoch_key ? permute(index, source->size(), derive_key(*epoch_key, 1)) : index, epoch_key, row);
      return;
    }
    sample -= taken;
    total -= weight;
    key = derive_key(key, ~uint64_t{0});
  }
}

void Samples::read(int64_t first, int64_t count, HostBatch& batch) const {
  require(first >= 0 && count >= 0, "cannot read {} samples from {} on", count, first);
  const bool masked = std::ranges::any_of(parts_, [](const Part& part) { return part.source->is_masked(); });
  batch.inputs.assign(count * seq_len_, 0);
  batch.targets.assign(count * seq_len_, unscored);
  batch.positions.assign(masked ? count * seq_len_ : 0, padding);
  for (int64_t i = 0; i < count && (order_ != Order::once || first + i < size_); ++i) {
    const auto row_of = [&](std::span<int32_t> all) { return all.empty() ? all : all.subspan(i * seq_len_, seq_len_); };
    read(first + i, {row_of(batch.inputs), row_of(batch.targets), row_of(batch.positions)});
  }
}

}  // namespace quern::trainers
