#pragma once

#include <string>
#include <string_view>

#include <quern/core/device.h>

namespace quern {

/// An ordered queue of launches. Launches on different streams are ordered only by the memory that they share.
class Stream {
 public:
  /// The device's stream of that name, made on first use. Every stream but "compute" has high priority.
  static Stream named(std::string_view name, Device device = default_device());
  /// The stream of the innermost StreamScope on this device, or else "compute".
  static Stream current(Device device = default_device());

  Device device() const { return device_; }
  int index() const { return index_; }
  std::string name() const;

 private:
  Stream(Device device, int index) : device_(device), index_(index) {}

  Device device_;
  int index_;
};

/// Sends this thread's launches, and takes its new tensors' memory, from `stream` for as long as it lives.
class StreamScope {
 public:
  explicit StreamScope(Stream stream);
  ~StreamScope();
  StreamScope(const StreamScope&) = delete;
  StreamScope& operator=(const StreamScope&) = delete;

 private:
  Stream outer_;
};

}  // namespace quern
