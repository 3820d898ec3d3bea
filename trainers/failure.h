// How a job of many ranks fails with one message.
#pragma once

#include <functional>

#include <quern/dist/world.h>

namespace quern::trainers {

/// Runs `work`, which must not communicate, on all ranks. If it throws on any, the same error is thrown on all; it
/// names the rank unless all had it.
void together(const dist::World& world, const std::function<void()>& work);

/// Joins the job, on the CPU, and runs `command`. An error is printed once, and ends every rank.
int exit_status_of(const std::function<void(const dist::World&)>& command);

}  // namespace quern::trainers
