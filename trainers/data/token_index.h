// The layouts of token files: Megatron's index and llm.c's header. Opening either takes constant time.
// A fault is an InputError; the caller adds the file.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace quern::trainers {

/// Little-endian tokens, in place.
struct TokenArray {
  std::string_view bytes;
  int64_t width = 1;  ///< of a token: 1, 2, 4 or 8 bytes

  int64_t size() const { return std::ssize(bytes) / width; }
  /// Copies the tokens from `first` on, and returns the largest, taken as unsigned.
  uint64_t read(int64_t first, std::span<int32_t> out) const;
};

/// The tokens of an llm.c shard, or nothing if the file does not start as one.
std::optional<TokenArray> llmc_tokens(std::string_view file);

/// Reads an .idx file in place.
class MegatronIndex {
 public:
  /// `data_bytes` is the size of the .bin file.
  MegatronIndex(std::string_view index, int64_t data_bytes);

  int64_t width() const { return width_; }
  int64_t documents() const { return std::ssize(documents_) / 8 - 1; }
  /// The position of the document's first token. That of `documents()` is the number of tokens.
  int64_t start_of(int64_t document) const;
  /// Those of the positions in [begin, end) at which a document starts.
  std::vector<int64_t> starts_within(int64_t begin, int64_t end) const;

  /// The content of an .idx file for documents of these sizes, in tokens of 2 or 4 bytes.
  static std::string write(std::span<const int64_t> sizes, int64_t width);

 private:
  std::string_view pointers_;   ///< the byte at which each sequence starts
  std::string_view documents_;  ///< the sequence at which each document starts
  int64_t width_ = 0;
  int64_t data_bytes_;
};

}  // namespace quern::trainers
