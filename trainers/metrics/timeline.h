#pragma once

#include <filesystem>

#include <quern/core/trace.h>
#include <quern/nn/module.h>

namespace quern::trainers {

/// Records every launch while it lives, with the module and microbatch that made it. Its hooks make the next step
/// run eagerly, which is what lets each stream be seen.
class Timeline {
 public:
  Timeline(nn::ModuleBase& model, Device device);
  ~Timeline();
  Timeline(const Timeline&) = delete;
  Timeline& operator=(const Timeline&) = delete;

  /// Waits for the device, and writes a file that ui.perfetto.dev opens.
  void write(const std::filesystem::path& path, int rank) const;

 private:
  std::vector<nn::HookHandle> hooks_;
  Trace trace_;
};

}  // namespace quern::trainers
