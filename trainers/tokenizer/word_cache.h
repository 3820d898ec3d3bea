#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include <quern/trainers/tokenizer/bpe.h>

namespace quern::trainers::tokenizing {

/// Remembers the tokens of short words, in a fixed 4 MiB. It serves one thread and one model.
class WordCache {
 public:
  /// Valid until the next call.
  std::span<const Token> encode(const Bpe& model, std::string_view word);

 private:
  struct alignas(64) Entry {
    std::array<int32_t, 6> ids;
    std::array<uint8_t, 6> starts;
    uint8_t count;
    uint8_t size;
    std::array<char, 32> word;
  };

  std::vector<Entry> entries_ = std::vector<Entry>(size_t{1} << 16);
  std::vector<Token> tokens_;
  MergeScratch scratch_;
};

}  // namespace quern::trainers::tokenizing
