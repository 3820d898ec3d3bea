#pragma once

#include <map>
#include <string>

#include <quern/dist/world.h>

namespace quern::trainers {

/// Each name's mean over the ranks that give it. All ranks call it. A name that Quern logs itself is an error.
std::map<std::string, double> pool_metrics(const std::map<std::string, double>& given, const dist::World& world);

}  // namespace quern::trainers
