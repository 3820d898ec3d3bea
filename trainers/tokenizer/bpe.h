#pragma once

#include <array>
#include <bitset>
#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include <quern/trainers/tokenizer/merges.h>
#include <quern/trainers/tokenizer/steps.h>
#include <quern/trainers/tokenizer/vocabulary.h>

namespace quern::trainers::tokenizing {

/// Turns one word into tokens.
class Bpe {
 public:
  Bpe(const Node& model, const Vocabulary& vocabulary, bool byte_level);

  void encode(std::string_view word, std::vector<Token>& tokens, MergeScratch& scratch) const;

  /// Splits before each space or newline that no merge can reach across, which changes no token. SentencePiece
  /// models take a whole text as one word; in parts, it can be cached and cut.
  void split(const Piece& word, const Chain& next) const;

  std::optional<int32_t> unknown() const { return unknown_; }
  /// How many of the word's bytes get no token at all, for want of an unknown one.
  int64_t lost_bytes(std::string_view word) const;

 private:
  static constexpr int32_t none = -1;

  struct Separator {
    std::string_view text;
    std::string spelling;
    std::bitset<256> joins;  ///< the last bytes of the tokens that can merge with one that starts with it
  };

  void read_merges(const Node& merges, const Vocabulary& vocabulary);
  void spell(std::string_view word, std::vector<Token>& tokens) const;
  bool has_fallback(std::string_view bytes) const;
  int32_t id_of(char32_t symbol) const { return symbol < symbols_.size() ? symbols_[symbol] : none; }

  bool byte_level_;
  bool fuse_unknown_;
  std::optional<int32_t> unknown_;
  std::vector<int32_t> symbols_;  ///< the ids of single bytes if `byte_level_`, or else of single characters
  std::array<int32_t, 256> fallback_{};
  IdMap whole_words_;  ///< those that skip the merges
  std::vector<Separator> separators_;
  Merges merges_;
};

}  // namespace quern::trainers::tokenizing
