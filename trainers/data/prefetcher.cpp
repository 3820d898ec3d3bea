#include <utility>

#include <quern/trainers/data/prefetcher.h>

namespace quern::trainers {

Prefetcher::Prefetcher(Samples samples, int64_t global_batch_size, int64_t rank, int64_t ranks)
    : samples_(std::move(samples)),
      global_batch_size_(global_batch_size),
      count_(global_batch_size / ranks),
      offset_(rank * count_) {}

HostBatch Prefetcher::batch(int64_t index) {
  HostBatch batch = std::exchange(next_index_, -1) == index ? next_.get() : read(index);
  next_ = std::async(std::launch::async, &Prefetcher::read, this, index + 1);
  next_index_ = index + 1;
  return batch;
}

HostBatch Prefetcher::read(int64_t index) const {
  HostBatch batch;
  samples_.read(index * global_batch_size_ + offset_, count_, batch);
  return batch;
}

}  // namespace quern::trainers
