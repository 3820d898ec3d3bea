#pragma once

#include <quern/trainers/callbacks.h>

namespace quern::trainers {

/// All of `train`. Returns its exit status: 0 when done, 2 for a bad config or input, 1 for any other failure.
int run_command_line(int argc, char** argv, const Callbacks& callbacks = {});

}  // namespace quern::trainers
