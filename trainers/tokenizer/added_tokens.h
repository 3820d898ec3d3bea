#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include <quern/trainers/tokenizer/steps.h>

namespace quern::trainers::tokenizing {

/// A token that is found in the text as a whole, before the model sees it.
struct AddedToken {
  std::string content;
  std::string in_text;  ///< the content as it is looked for, and decoded
  int32_t id = 0;
  bool special = true;
  bool normalized = false;   ///< it is looked for after the normalizer has run
  bool single_word = false;  ///< it does not count inside a word
  bool lstrip = false;       ///< it swallows the white space before it
  bool rstrip = false;
};

/// Takes a token's id and its offset in the input.
using TokenSink = std::function<void(int32_t, size_t)>;

/// Finds added tokens: the leftmost, and of those the longest.
class AddedTokenFinder {
 public:
  void add(const AddedToken& token);
  /// Hands on the tokens and the text between them, in order.
  void split(const Piece& piece, const TokenSink& found, const Chain& between) const;

  /// As in `Pattern::is_local`.
  bool is_local() const { return local_; }

 private:
  struct Branch {
    std::map<char, int32_t> children;
    int32_t token = -1;
  };

  const AddedToken* longest_at(std::string_view text, size_t at) const;

  std::vector<AddedToken> tokens_;
  std::vector<Branch> trie_{1};
  std::array<bool, 256> starts_token_{};
  bool local_ = true;
};

constexpr size_t max_added_token_bytes = 1024;

}  // namespace quern::trainers::tokenizing
