#pragma once

#include <functional>
#include <string>
#include <vector>

#include <quern/core/device.h>

namespace quern {

struct TraceEvent {
  std::string name;
  std::string stream;
  std::string label;
  double start_us = 0;
  double end_us = 0;
};

/// Times every launch on a device while it lives. A graph's replay is one launch.
class Trace {
 public:
  /// `label` is asked, at each launch, what the host is working on.
  explicit Trace(Device device = default_device(), std::function<std::string()> label = nullptr);
  ~Trace();
  Trace(const Trace&) = delete;
  Trace& operator=(const Trace&) = delete;

  /// Waits for the device. The events are in launch order, and times count from the earliest.
  std::vector<TraceEvent> events() const;

 private:
  struct Pending {
    TraceEvent event;
    std::function<double()> start;
    std::function<double()> end;
  };

  Device device_;
  std::vector<Pending> pending_;
};

}  // namespace quern
