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

/// The cores that a process may run on; by default, the calling thread.
inline cpu_set_t allowed_cores(pid_t process = 0) {
  cpu_set_t allowed{};
  sched_getaffinity(process, sizeof allowed, &allowed);
  return allowed;
}

inline int usable_cores() {
  const cpu_set_t allowed = allowed_cores();
  return std::max(CPU_COUNT(&allowed), 1);
}

}  // namespace quern
