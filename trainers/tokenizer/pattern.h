#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include <quern/trainers/tokenizer/json.h>
#include <quern/trainers/tokenizer/tokenizer.h>

struct pcre2_real_code_8;

namespace quern::trainers::tokenizing {

/// What a Split or a Replace looks for. All text must be valid UTF-8.
class Pattern {
 public:
  static Pattern literal(std::string text);
  /// Takes Oniguruma's syntax. Whatever PCRE2 would read in another way is translated, or else is an InputError.
  static Pattern regex(std::string_view source);
  /// Takes {"String": ...} or {"Regex": ...}.
  static Pattern read(const Node& node);

  /// Whether matches are known to depend only on the words around them, and not on where the search began.
  bool is_local() const { return local_; }

  /// Gives the matches in one text, from left to right.
  class Search {
   public:
    Search(const Pattern& pattern, std::string_view text);
    Search(const Search&) = delete;
    Search& operator=(const Search&) = delete;

    std::optional<ByteRange> next();

   private:
    std::optional<ByteRange> find() const;

    std::string_view literal_;
    const pcre2_real_code_8* code_;
    std::string stand_in_;
    std::string_view text_;
    size_t from_ = 0;
    bool after_match_ = false;
  };

 private:
  std::string literal_;
  std::shared_ptr<const pcre2_real_code_8> code_;
  std::shared_ptr<const pcre2_real_code_8> recent_code_;  ///< slower, for text that `has_recent_characters`
  bool local_ = false;
  bool knows_unicode_17_ = false;
};

/// The same regex for PCRE2. With `recent`, its categories also list the characters that PCRE2 may not know.
std::string translate_regex(std::string_view source, bool recent);

constexpr std::string_view gpt2_words = R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";
/// The ranges are from Unicode 17, which the library knows when it looks for digits.
constexpr std::string_view any_digit = R"([\p{N}\x{11DE0}-\x{11DE9}\x{16FF4}-\x{16FF6}])";

}  // namespace quern::trainers::tokenizing
