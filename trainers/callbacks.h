#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>

namespace quern::trainers {

class Trainer;

/// A program's own part in a training run. Every rank calls them, and each is optional.
struct Callbacks {
  /// Before this process's first step, or before `eval`, with the model sharded and loaded: the place to add hooks.
  /// `step` is the loaded checkpoint's. Set first weights only if it is 0, or they replace the trained ones.
  std::function<void(Trainer&, int64_t step)> on_start;
  /// When a logged step has ended, and before the next begins. Each name is logged with its mean over the ranks that
  /// give it.
  std::function<std::map<std::string, double>(Trainer&, int64_t step)> on_log;
};

}  // namespace quern::trainers
