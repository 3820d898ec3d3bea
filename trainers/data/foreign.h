// Formats that Quern does not read. Each is refused by name, with a way to convert it.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace quern::trainers {

/// In lower case, with its dot.
std::string extension_of(const std::filesystem::path& path);

/// Refuses what is neither text nor tokens, whatever its name.
void refuse_foreign_content(const std::filesystem::path& path, std::string_view content);
/// Refuses text that is not UTF-8, going by its byte order mark.
void refuse_wide_text(const std::filesystem::path& path, std::string_view content);
/// Refuses what is unlikely to be meant as running text: tables, JSON and binary files.
void refuse_unless_plain_text(const std::filesystem::path& path, std::string_view content);

}  // namespace quern::trainers
