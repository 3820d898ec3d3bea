#pragma once

#include <quern/trainers/trainer.h>

namespace quern::trainers {

/// Runs every step, with its evaluations, metrics and traces. All ranks call it, and rank 0 reports.
void run_loop(Trainer& trainer);

}  // namespace quern::trainers
