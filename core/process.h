// What this process was started with.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <string_view>

#include <sched.h>

namespace quern {

/// Empty if it is not set.
inline std::string_view environment_variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

/// How many cores the calling thread may run on.
inline int usable_cores() {
  cpu_set_t allowed{};
  sched_getaffinity(0, sizeof allowed, &allowed);
  return std::max(CPU_COUNT(&allowed), 1);
}

}  // namespace quern
