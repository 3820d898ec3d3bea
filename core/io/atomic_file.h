#pragma once

#include <cstddef>
#include <filesystem>
#include <span>
#include <string_view>

namespace quern {

/// A file that appears under its name whole or not at all. Every failure to write is an Error that names it.
class AtomicFile {
 public:
  /// Refused while another is being written to the same path.
  explicit AtomicFile(std::filesystem::path path);
  /// Without a `commit`, leaves whatever stood at the path before.
  ~AtomicFile();
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;

  void write(std::span<const std::byte> bytes);
  void write(std::string_view text) { write(std::as_bytes(std::span(text))); }
  /// Waits until the bytes are on disk, then gives the file its name.
  void commit();

 private:
  void check(bool succeeded) const;

  std::filesystem::path path_;
  std::filesystem::path draft_;
  int descriptor_;
};

inline void write_file(const std::filesystem::path& path, std::string_view text) {
  AtomicFile file(path);
  file.write(text);
  file.commit();
}

}  // namespace quern
