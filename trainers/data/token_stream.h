#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include <quern/trainers/data/token_file.h>

namespace quern::trainers {

/// The tokens of several files, end to end.
class TokenStream {
 public:
  /// Checks each file's first tokens. In a file with no index, a document ends at `eos`.
  TokenStream(std::vector<TokenFile> files, int64_t vocab_size, std::optional<int32_t> eos);

  int64_t size() const { return ends_.empty() ? 0 : ends_.back(); }

  /// Copies the tokens from `first` on. One that is past the vocabulary is an InputError. Unless `positions` is
  /// empty, it gets each token's position within its document, or within `out` if that starts later.
  void read(int64_t first, std::span<int32_t> out, std::span<int32_t> positions = {}) const;

 private:
  void read(const TokenFile& file, int64_t first, std::span<int32_t> out) const;
  void number(const TokenFile& file, int64_t first, std::span<const int32_t> tokens,
              std::span<int32_t> positions) const;

  std::vector<TokenFile> files_;
  std::vector<int64_t> ends_;
  int64_t vocab_size_;
  std::optional<int32_t> eos_;
};

}  // namespace quern::trainers
