#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>

#include <quern/trainers/report/curve.h>

namespace quern::trainers {

/// What a run's folder says of it.
struct RunLog {
  std::filesystem::path folder;  ///< absolute
  int64_t last_step = 0;
  std::map<std::string, Curve, std::less<>> curves;          ///< by tag
  std::optional<std::map<std::string, std::string>> config;  ///< by dotted key; empty without a config.yaml
};

/// The run may still be writing: a last line that is cut short is left out. Any other bad line is an InputError.
RunLog read_run_log(const std::filesystem::path& folder);

}  // namespace quern::trainers
