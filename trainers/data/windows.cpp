#include <algorithm>
#include <numeric>

#include <quern/core/kernels/philox.h>
#include <quern/trainers/data/windows.h>

namespace quern::trainers {

void Windows::read(int64_t index, std::optional<uint64_t> epoch_key, const Row& row) const {
  const auto offset = static_cast<int64_t>(epoch_key ? derive_key(*epoch_key, 0) % length_ : 0);
  // A last window that the offset pushes over the end stops there, so that every epoch has as many samples.
  const int64_t start = std::min(begin_ + offset + index * length_, end_ - 1 - length_);
  if (masked_) {
    stream_->read(start, row.inputs, row.positions);
  } else {
    stream_->read(start, row.inputs);
    std::ranges::iota(row.positions, 0);
  }
  std::ranges::copy(row.inputs.subspan(1), row.targets.begin());
  stream_->read(start + length_, row.targets.last(1));
}

}  // namespace quern::trainers
