#pragma once

#include <cstddef>
#include <memory>
#include <string>

#include <quern/core/tensor.h>

namespace quern {

/// An allocation. It returns to its stream's pool with its last owner.
struct Block {
  std::byte* data = nullptr;
  int64_t bytes = 0;
  int stream = 0;
  int64_t serial = 0;
};

/// What views share. It can be pointed at other memory, or at none, and all its views follow: that is how a sharded
/// weight is gathered and released while the tape holds views of it.
class Storage {
 public:
  Storage(Device device, std::shared_ptr<Block> block, int64_t start)
      : device_(device), block_(std::move(block)), start_(start) {}
  /// Without memory until it is bound. `complaint` is the error for using it then.
  Storage(Device device, std::string complaint) : device_(device), complaint_(std::move(complaint)) {}

  Device device() const { return device_; }
  bool is_bound() const { return block_ != nullptr; }
  const std::shared_ptr<Block>& block() const { return block_; }
  /// `op` is for the error message.
  std::byte* data(const char* op) const;

  /// Aliases `memory` from its first element on. None of these three counts as a write.
  void bind(const Tensor& memory);
  void unbind() { block_.reset(); }
  void swap_memory(Storage& other) noexcept {
    std::swap(block_, other.block_);
    std::swap(start_, other.start_);
  }

  /// Counts writes, so that autograd can tell that a saved tensor was overwritten.
  int64_t version() const { return version_; }
  void mark_written() { ++version_; }
  /// The same for a launch, which is refused after `forbid_writes`.
  void note_write(const char* op);
  void forbid_writes(std::string why) { why_read_only_ = std::move(why); }

 private:
  Device device_;
  std::shared_ptr<Block> block_;
  int64_t start_ = 0;  ///< in bytes
  int64_t version_ = 0;
  std::string complaint_;
  std::string why_read_only_;
};

/// Runs `work`, and says whether any tensor that this thread allocates in it outlives it.
bool leaves_tensors(const std::function<void()>& work);

}  // namespace quern
