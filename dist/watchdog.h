#pragma once

#include <chrono>
#include <functional>
#include <thread>

#include <quern/dist/world.h>

namespace quern::dist {

struct WatchdogOptions {
  std::chrono::duration<double> timeout = std::chrono::minutes(10);
  /// Whether the process has been told to end. A launcher that has lost a rank does so just before it kills the
  /// others, so a rank that is stuck then says where at once. It is called on another thread.
  std::function<bool()> told_to_end;
};

/// Ends the job, with status 1, within the timeout of the moment at which its collectives stop moving. Each live rank
/// prints its last collective and module, and ranks that do not answer are named.
class Watchdog {
 public:
  /// All ranks call it, before the first step: a graph that was captured earlier leaves no trail.
  explicit Watchdog(const World& world, const WatchdogOptions& options = {});
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;

 private:
  World world_;
  std::shared_ptr<void> watching_;
  std::jthread thread_;
};

}  // namespace quern::dist
