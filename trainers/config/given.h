#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include <quern/trainers/config/value.h>

namespace quern::trainers {

/// The values that are left when later files and overrides have replaced earlier ones. Each is named by its full path.
struct GivenValues {
  std::vector<Value> declared;
  std::vector<Value> model;  ///< the model's own keys, in order; they cannot be checked until the model's type is known
};

GivenValues gather_values(const std::vector<std::filesystem::path>& files, const std::vector<std::string>& overrides);

/// The path of every section and of every declared key.
const std::vector<std::string>& declared_paths();

}  // namespace quern::trainers
