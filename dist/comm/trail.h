#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include <quern/core/device.h>

namespace quern::dist {

/// Which collective a communicator or a channel is in. A stream writes that to host memory itself, so it also holds
/// under a graph, and it can be read while the runtime and the driver are stuck.
class Trail {
 public:
  struct Position {
    std::string collective;  ///< empty before the first
    bool waiting = false;
    bool on_host = false;

    bool operator==(const Position&) const = default;
  };

  /// `group` is such as "among 4 ranks". A channel's trail has no device.
  Trail(std::string group, Device device);
  explicit Trail(std::string group);
  ~Trail();
  Trail(const Trail&) = delete;
  Trail& operator=(const Trail&) = delete;

  /// A launch's work with a mark on either side, which also names the module that is running now.
  std::function<void()> marked(const char* collective, std::function<void()> work);
  /// The same for a wait on the host, which is run at once.
  void follow(std::string_view collective, const std::function<void()>& wait);

  /// Streams leave marks only while the result lives.
  static std::shared_ptr<void> watch();
  /// Of every trail in this process, in the order of making.
  static std::vector<Position> positions();
  /// How many collectives the host has issued.
  static int64_t issued();

 private:
  Trail(std::string group, Device device, bool on_host);
  int32_t number_of(const std::string& collective);
  int32_t& mark() const { return *reinterpret_cast<int32_t*>(mark_.get()); }

  std::string group_;
  Device device_;
  bool on_host_;
  std::shared_ptr<std::byte> mark_;  ///< the number of the latest collective, negative once it has finished
  std::map<std::string, int32_t> numbers_;
  std::vector<std::string> collectives_{""};
};

}  // namespace quern::dist
