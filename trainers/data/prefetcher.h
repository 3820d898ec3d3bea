#pragma once

#include <cstdint>
#include <future>

#include <quern/trainers/data/samples.h>

namespace quern::trainers {

/// Gives one rank its share of each global batch, and reads the next on another thread meanwhile.
class Prefetcher {
 public:
  /// The rank's share is the `rank`th of `ranks` equal runs of samples.
  Prefetcher(Samples samples, int64_t global_batch_size, int64_t rank, int64_t ranks);
  Prefetcher(const Prefetcher&) = delete;
  Prefetcher& operator=(const Prefetcher&) = delete;

  /// Batches count from 0, and may be asked for in any order. A fault in the data is thrown only with its own batch.
  HostBatch batch(int64_t index);

 private:
  HostBatch read(int64_t index) const;

  Samples samples_;
  int64_t global_batch_size_;
  int64_t count_;
  int64_t offset_;
  int64_t next_index_ = -1;
  std::future<HostBatch> next_;  ///< last, so that its thread ends before the rest goes
};

}  // namespace quern::trainers
