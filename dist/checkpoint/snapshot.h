#pragma once

#include <future>

#include <quern/dist/checkpoint/holdings.h>
#include <quern/dist/checkpoint/index.h>

namespace quern::dist::checkpoint {

/// A host copy of the elements of which this process is the counted holder. It takes no memory on the device, where
/// a run may have none to spare.
class Snapshot {
 public:
  Snapshot(const std::vector<Holding>& holdings, Device device);

  /// Takes the host memory, on any thread. Pinning it for a GPU is slow, so it is done once.
  void prepare();
  /// Queues the copies on a stream of their own. The result is ready when they are done.
  std::shared_future<void> take() const;
  /// On any thread, once the copies are done. It makes no file if there is nothing to write.
  SavedTensors write(const std::filesystem::path& file) const;

 private:
  struct Part {
    std::string name;
    Shape shape;
    int64_t begin = 0;
    Tensor source;
    std::span<std::byte> copy;  ///< in the source's dtype
  };

  Device device_;
  std::vector<Part> parts_;
  std::shared_ptr<std::byte> memory_;
};

}  // namespace quern::dist::checkpoint
