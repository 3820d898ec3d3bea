#pragma once

#include <quern/dist/world.h>
#include <quern/trainers/config/config.h>

namespace quern::trainers {

/// Makes `run.dir`, checks that all ranks see the same one, and writes the resolved config there.
void prepare_run_folder(const Config& config, const dist::World& world);

}  // namespace quern::trainers
