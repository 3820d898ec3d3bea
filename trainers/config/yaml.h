#pragma once

#include <filesystem>
#include <string>

#include <quern/trainers/config/value.h>

namespace quern::trainers {

/// The line, from 1, that holds this offset.
int64_t line_at(std::string_view text, size_t offset);

/// The text of a config file or a config.json, which may be a pipe. One too large to be a config is refused.
std::string read_config_file(const std::filesystem::path& path);

/// One YAML document. Origins are "source:line".
Value parse_yaml_file(const std::filesystem::path& path);
/// The same for a value that has no file. Every origin is `source`.
Value parse_yaml(const std::string& text, const std::string& source);

}  // namespace quern::trainers
