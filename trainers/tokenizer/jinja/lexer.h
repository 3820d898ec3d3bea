#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace quern::trainers::jinja {

struct Token {
  /// `output` opens {{ and `statement` opens {%. `close` ends either.
  enum class Kind : uint8_t { text, output, statement, close, word, string, number, end };

  Kind kind;
  std::string text;  ///< a word is a name or an operator
  int64_t line;
};

/// A template's tokens, with white space trimmed as under transformers' trim_blocks and lstrip_blocks.
class Tokens {
 public:
  explicit Tokens(std::string_view source);

  const Token& peek(size_t ahead = 0) const;
  const Token& take();
  bool is(std::string_view word, size_t ahead = 0) const;
  bool accept(std::string_view word);
  void expect(std::string_view word);
  void expect_close();
  std::string take_name();
  /// Throws an InputError about the next token.
  [[noreturn]] void refuse() const;

 private:
  std::vector<Token> tokens_;
  size_t at_ = 0;
};

}  // namespace quern::trainers::jinja
