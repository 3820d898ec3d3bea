// The lines of a .jsonl file.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include <quern/trainers/data/files.h>

namespace quern::trainers {

/// A record has only the members of its kind.
struct Record {
  FileKind kind{};
  std::string text;           ///< of a text record; or prompt, separator and response
  size_t response_begin = 0;  ///< in `text`
  std::vector<Message> messages;
  std::vector<int32_t> ids;
  std::vector<int32_t> labels;
};

/// A bad one is an InputError; `for_each_record` adds file and line.
Record parse_record(std::string_view line, const DataConfig& data);

/// Visits the lines within `range` of a file's text that are not blank, until `visit` returns false. Adds file and
/// line to an InputError.
void for_each_record(const std::filesystem::path& path, std::string_view text, ByteRange range,
                     const std::function<bool(std::string_view)>& visit);

/// The kind of a file's first record, which all its others must have too.
FileKind kind_of_records(const std::filesystem::path& path, std::string_view text, const DataConfig& data);

/// For messages: the fields that make a record one of this kind.
std::string fields_of(FileKind kind, const DataConfig& data);

}  // namespace quern::trainers
