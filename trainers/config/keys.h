#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <quern/trainers/config/config.h>
#include <quern/trainers/config/value.h>

namespace quern::trainers {

/// A key's declaration, bound to its field in one Config.
struct Key {
  static constexpr std::string_view required = "required";
  static constexpr std::string_view unset = "unset";

  std::string path;
  std::string fallback;  ///< the default as YAML, or one of the two words above
  std::string expects;
  std::string help;
  std::optional<OptimizerType> optimizer;  ///< the only one that it goes with

  std::function<bool(const Value&)> read;             ///< false for a bad value
  std::function<std::optional<std::string>()> write;  ///< nothing while the field is unset

  bool has_default() const { return fallback != required && fallback != unset; }
  bool applies_to(const Config& config) const { return !optimizer || optimizer == config.optimizer.type; }
};

/// Every key, in the order of the reference. `config` must outlive them.
std::vector<Key> keys_of(Config& config);

/// "data" and "seq_len" for "data.seq_len". A path without a dot has no section.
inline std::string section_of(const std::string& path) {
  const size_t dot = path.rfind('.');
  return path.substr(0, dot == std::string::npos ? 0 : dot);
}
inline std::string name_of(const std::string& path) { return path.substr(path.rfind('.') + 1); }

}  // namespace quern::trainers
