#pragma once

#include <optional>
#include <string>
#include <vector>

namespace quern::trainers {

/// The one of the `known` dotted paths that a misspelt or misplaced `path` most likely means.
std::optional<std::string> nearest_key(const std::string& path, const std::vector<std::string>& known);

/// Refuses `path`, with the nearest key, and with its section's keys unless that is one of them.
[[noreturn]] void reject_unknown_key(const std::string& origin, const std::string& path,
                                     const std::vector<std::string>& known);

}  // namespace quern::trainers
