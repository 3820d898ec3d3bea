#include <quern/core/storage.h>

namespace quern {

std::byte* Storage::data(const char* op) const {
  require(is_bound(), "{}: {}", op, complaint_);
  return block_->data + start_;
}

void Storage::note_write(const char* op) {
  require(why_read_only_.empty(), "{}: {}", op, why_read_only_);
  mark_written();
}

void Storage::bind(const Tensor& memory) {
  const Storage& other = *memory.storage();
  require(other.device_ == device_ && other.is_bound(), "bind: {} has no memory on {}", memory, device_);
  block_ = other.block_;
  start_ = other.start_ + memory.offset() * size_of(memory.dtype());
}

}  // namespace quern
