// How a job of many ranks fails with one message.
#pragma once

#include <functional>

#include <quern/dist/world.h>

namespace quern::trainers {

/// Joins the job, on the CPU, and runs `command`. An error is printed once, and ends every rank.
int exit_status_of(const std::function<void(const dist::World&)>& command);

}  // namespace quern::trainers
