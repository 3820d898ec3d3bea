#include <algorithm>

#include <quern/core/runtime/runtime.h>
#include <quern/core/trace.h>

namespace quern {

using runtime::Runtime;

Trace::Trace(Device device, std::function<std::string()> label) : device_(device) {
  Runtime::of(device).set_observer(
      [this, label = std::move(label)](const char* name, int stream, runtime::Queue& queue) {
        pending_.push_back({{name, Runtime::of(device_).stream_name(stream), label ? label() : ""}, queue.timestamp()});
        return [this, &queue] { pending_.back().end = queue.timestamp(); };
      });
  Runtime::of(device).backend().restart_clock();
}

Trace::~Trace() { Runtime::of(device_).set_observer(nullptr); }

std::vector<TraceEvent> Trace::events() const {
  synchronize(device_);
  std::vector<TraceEvent> events;
  for (const Pending& pending : pending_) {
    if (!pending.end) continue;  // its launch threw
    TraceEvent& event = events.emplace_back(pending.event);
    event.start_us = pending.start();
    event.end_us = pending.end();
  }
  if (events.empty()) return events;
  const double earliest = std::ranges::min(events, {}, &TraceEvent::start_us).start_us;
  for (TraceEvent& event : events) {
    event.start_us -= earliest;
    event.end_us -= earliest;
  }
  return events;
}

}  // namespace quern
