// Which files a config names, and what they hold.
#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <vector>

#include <quern/trainers/config/config.h>

namespace quern::trainers {

enum class FileKind : uint8_t {
  tokens,
  text,
  text_records,
  pairs,  ///< records of a prompt and a response
  chats,
  labelled,  ///< records of input_ids and labels
};

/// Whether the file's records are packed whole. All else is running text, which is cut into windows.
inline bool is_packed(FileKind kind) {
  return kind == FileKind::pairs || kind == FileKind::chats || kind == FileKind::labelled;
}

struct DataFile {
  std::filesystem::path path;
  FileKind kind{};
  int64_t bytes = 0;
};

/// The files of a path or a glob, sorted by name. One that is missing, empty or in a format that would be misread is
/// refused. Reads only the start of each.
std::vector<DataFile> find_files(const std::filesystem::path& pattern, const DataConfig& data);

int64_t total_bytes(std::span<const DataFile> files);

/// Whether any training or validation file holds text, or tokens. The files need not exist.
bool has_text(const DataConfig& data);
bool has_tokens(const DataConfig& data);

}  // namespace quern::trainers
