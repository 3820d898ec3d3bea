// Which files a config names, and what they hold.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string_view>
#include <vector>

#include <quern/trainers/config/config.h>

namespace quern::trainers {

enum class FileKind : uint8_t { text, tokens };

/// What the file is to be read as, going by its name.
FileKind kind_of(const std::filesystem::path& path, DataFormat format);

/// Whether any training or validation file is of this kind. The files need not exist.
bool has_files(const DataConfig& data, FileKind kind);

/// The files of each path or glob in turn, a glob's sorted by name. One that matches nothing is refused.
std::vector<std::filesystem::path> find_files(const std::vector<std::filesystem::path>& patterns);

/// Refuses, by name, a file in a format that would be misread as its `kind_of`.
void check_format(const std::filesystem::path& path, std::string_view content, DataFormat format);

}  // namespace quern::trainers
