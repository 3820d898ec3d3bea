#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <span>
#include <string_view>

namespace quern {

/// A whole file, read-only. Only the pages that are touched take memory. Copies share one mapping.
class MappedFile {
 public:
  /// An InputError if `path` is not a regular file that can be read.
  explicit MappedFile(std::filesystem::path path);

  const std::filesystem::path& path() const { return path_; }
  std::span<const std::byte> bytes() const { return {data_.get(), size_}; }
  std::string_view text() const { return {reinterpret_cast<const char*>(data_.get()), size_}; }

 private:
  std::filesystem::path path_;
  std::shared_ptr<const std::byte> data_;
  size_t size_ = 0;
};

}  // namespace quern
