#pragma once

#include <string>

#include <quern/trainers/trainer.h>

namespace quern::trainers {

std::string describe(const dist::GraphChoice& choice);

/// What a run prints at its start: a line each for the model, data, batch, layout, device, memory and output.
std::string summarize(const Trainer& trainer);

}  // namespace quern::trainers
