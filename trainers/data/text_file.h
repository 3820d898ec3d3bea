#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include <quern/core/io/mapped_file.h>

namespace quern::trainers {

std::string_view without_byte_order_mark(std::string_view text);

/// A file's text, less what only an editor put there: a byte order mark, and the CR of each CRLF.
/// A large file with no CRLF is mapped, and any other is copied.
class TextFile {
 public:
  explicit TextFile(const std::filesystem::path& path);

  std::string_view text() const { return mapped_ ? without_byte_order_mark(mapped_->text()) : copy_; }

 private:
  std::optional<MappedFile> mapped_;
  std::string copy_;
};

}  // namespace quern::trainers
