#pragma once

#include <quern/trainers/callbacks.h>
#include <quern/trainers/checkpoints/saves.h>

namespace quern::trainers {

/// Runs the steps after `standing`, with their evaluations, metrics, traces and saves. All ranks call it, and rank 0
/// reports. Returns false if the run was stopped before its end; either way its latest step is on disk.
bool run_loop(Trainer& trainer, Saves& saves, const Standing& standing, const Callbacks& callbacks);

}  // namespace quern::trainers
