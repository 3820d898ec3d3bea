// The one door to the device. Every kernel, copy and collective passes through `Launch::submit`, which makes its
// stream wait for exactly the earlier launches that touched the same bytes.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include <quern/core/stream.h>
#include <quern/core/tensor.h>
#include <quern/core/view.h>

namespace quern {

/// Bytes that a launch touches.
struct Access {
  const std::byte* begin = nullptr;
  const std::byte* end = nullptr;
  bool write = false;
};

/// A launch being declared. Declaring a tensor is the only way to learn its address.
class Launch {
 public:
  /// `name` must outlive the launch; it is what traces and errors show.
  explicit Launch(const char* name) : name_(name) {}

  In read(const Tensor& tensor);
  Out write(const Tensor& tensor);

  /// That of the tensors declared so far.
  Device device() const;
  /// False if every tensor to be written is empty; an error if they are not, but one to be read is, or if none is
  /// declared.
  bool has_work() const;

  /// Queues `work` on the current stream. The CPU runs it later, on the stream's thread. CUDA runs it at once,
  /// and it should queue device work on `cuda::stream()`.
  void submit(std::function<void()> work) const;
  /// Also blocks the host until the work is done.
  void submit_and_wait(std::function<void()> work) const;

 private:
  Out declare(const Tensor& tensor, bool write);

  const char* name_;
  std::optional<Device> device_;
  std::vector<Access> accesses_;
  bool reads_empty_ = false;
  bool has_output_ = false;
  bool writes_ = false;
};

/// Holds `stream` up for that long. For testing what waits for what.
void stall(Stream stream, double microseconds);

}  // namespace quern
