#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include <quern/core/io/mapped_file.h>
#include <quern/trainers/config/config.h>

namespace quern::trainers {

/// The tokens of several files, end to end. Token files are mapped, and text is held in memory.
class TokenStream {
 public:
  /// Checks each file's format and its first tokens.
  TokenStream(const std::vector<std::filesystem::path>& files, const DataConfig& data, int64_t vocab_size);

  int64_t size() const { return parts_.empty() ? 0 : parts_.back().end; }

  /// Copies the tokens from `first` on. One that is past the vocabulary is an InputError.
  void read(int64_t first, std::span<int32_t> out) const;

 private:
  struct Part {
    std::filesystem::path path;
    std::variant<std::string, MappedFile> content;
    int64_t token_bytes = 1;
    int64_t begin = 0;
    int64_t end = 0;

    std::string_view bytes() const;
  };

  static Part open(const std::filesystem::path& path, const DataConfig& data);
  void read(const Part& part, int64_t first, std::span<int32_t> out) const;

  std::vector<Part> parts_;
  int64_t vocab_size_;
};

}  // namespace quern::trainers
