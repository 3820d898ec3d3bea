#pragma once

#include <string>

#include <quern/trainers/trainer.h>

namespace quern::trainers {

/// Lets a model of bytes go on from the start of its data, for `run.sample_tokens`. All ranks call it, and rank 0
/// gets the text.
std::string write_sample(const Trainer& trainer);

}  // namespace quern::trainers
