#include <algorithm>
#include <cctype>
#include <charconv>
#include <utility>

#include <quern/core/error.h>
#include <quern/trainers/tokenizer/jinja/lexer.h>
#include <quern/trainers/tokenizer/utf8.h>

namespace quern::trainers::jinja {
namespace {

using namespace tokenizing;
using Kind = Token::Kind;

constexpr size_t npos = std::string_view::npos;
/// Also bounds the depth to which an expression recurses.
constexpr size_t max_tokens_in_tag = 1000;

bool is_digit(char byte) { return std::isdigit(byte_of(byte)) != 0; }
bool is_in_name(char byte) { return std::isalnum(byte_of(byte)) != 0 || byte == '_'; }

class Lexer {
 public:
  explicit Lexer(std::string_view source) : rest_(source) {}

  std::vector<Token> run() {
    while (!rest_.empty()) {
      text();
      if (!rest_.empty()) tag();
    }
    add(Kind::end, "the end");
    return std::move(tokens_);
  }

 private:
  void add(Kind kind, std::string_view text) { tokens_.push_back({kind, std::string(text), line_}); }

  std::string_view take(size_t count) {
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(taken.size());
    line_ += std::ranges::count(taken, '\n');
    if (!taken.empty()) starts_line_ = taken.back() == '\n';
    return taken;
  }

  void text() {
    size_t open = rest_.find('{');
    while (open != npos && rest_.substr(open + 1, 1).find_first_of("{%#") == npos) open = rest_.find('{', open + 1);
    const bool started_line = starts_line_;
    std::string_view text = take(open);
    if (rest_.size() > 2 && rest_[2] == '-') {
      text = text.substr(0, skip_space_back(text, text.size()));
    } else if (rest_.size() > 2 && rest_[1] != '{' && rest_[2] != '+') {
      const size_t line = text.rfind('\n') + 1;
      if ((line > 0 || started_line) && skip_space(text, line) == text.size()) text = text.substr(0, line);
    }
    if (!text.empty()) add(Kind::text, text);
  }

  void tag() {
    const char kind = take(2)[1];
    const std::string close = {kind == '{' ? '}' : kind, '}'};
    if (rest_.starts_with('-') || rest_.starts_with('+')) take(1);
    char control = 0;
    if (kind == '#') {
      const std::string_view comment = take(rest_.find(close));
      if (!comment.empty()) control = comment.back();
    } else {
      add(kind == '{' ? Kind::output : Kind::statement, {});
      control = inside(close);
      add(Kind::close, close);
    }
    if (take(2) != close) reject("line {}: a tag is not closed", line_);
    if (control == '-') take(skip_space(rest_, 0));
    if (control != '+' && control != '-' && kind != '{' && rest_.starts_with('\n')) take(1);
  }

  /// Reads up to `close`, and gives the sign before it.
  char inside(std::string_view close) {
    int64_t braces = 0;
    for (size_t count = 0; count < max_tokens_in_tag; ++count) {
      take(skip_space(rest_, 0));
      if (rest_.empty() || (braces == 0 && rest_.starts_with(close))) return 0;
      const char first = rest_[0];
      if ((first == '-' || first == '+') && rest_.substr(1).starts_with(close)) return take(1)[0];
      if (first == '"' || first == '\'') {
        string();
      } else if (is_in_name(first)) {
        const auto* end = std::ranges::find_if_not(rest_, is_digit(first) ? is_digit : is_in_name);
        add(is_digit(first) ? Kind::number : Kind::word, take(end - rest_.begin()));
      } else {
        const std::string_view pair = rest_.substr(0, 2);
        const bool is_pair = pair == "==" || pair == "!=" || pair == "<=" || pair == ">=" || pair == "//";
        braces += first == '{' ? 1 : first == '}' ? -1 : 0;
        add(Kind::word, take(is_pair ? 2 : character_at(rest_, 0).size));
      }
    }
    reject("line {}: a tag may have at most {} tokens", line_, max_tokens_in_tag);
  }

  void string() {
    constexpr std::string_view escapes = "ntr\\'\"";
    constexpr std::string_view meanings = "\n\t\r\\'\"";
    const char quote = take(1)[0];
    std::string text;
    while (!rest_.starts_with(quote)) {
      if (rest_.size() < 2) reject("line {}: a string is not closed", line_);
      const char byte = take(1)[0];
      if (byte != '\\') {
        text += byte;
      } else if (escapes.contains(rest_[0])) {
        text += meanings[escapes.find(take(1)[0])];
      } else {
        append(text, numeric_escape());
      }
    }
    take(1);
    add(Kind::string, text);
  }

  char32_t numeric_escape() {
    const std::string_view escape = take(rest_[0] == 'u' ? 5 : rest_[0] == 'x' ? 3 : 1);
    uint32_t code = 0;
    const char* end = escape.data() + escape.size();
    if (escape.size() < 3 || std::from_chars(&escape[1], end, code, 16).ptr != end || (code >> 11U) == 0x1B) {
      reject("line {}: Quern lacks the escape \\{}", line_, escape);
    }
    return code;
  }

  std::string_view rest_;
  int64_t line_ = 1;
  bool starts_line_ = true;
  std::vector<Token> tokens_;
};

}  // namespace

Tokens::Tokens(std::string_view source) {
  std::string text = replace_all(replace_all(source, "\r\n", "\n"), "\r", "\n");
  if (text.ends_with('\n')) text.pop_back();
  tokens_ = Lexer(text).run();
}

const Token& Tokens::peek(size_t ahead) const { return tokens_[std::min(at_ + ahead, tokens_.size() - 1)]; }

const Token& Tokens::take() {
  if (peek().kind == Kind::end) refuse();
  return tokens_[at_++];
}

bool Tokens::is(std::string_view word, size_t ahead) const {
  return peek(ahead).kind == Kind::word && peek(ahead).text == word;
}

bool Tokens::accept(std::string_view word) {
  const bool found = is(word);
  if (found) ++at_;
  return found;
}

void Tokens::expect(std::string_view word) {
  if (!accept(word)) refuse();
}

void Tokens::expect_close() {
  if (peek().kind != Kind::close) refuse();
  ++at_;
}

std::string Tokens::take_name() {
  if (peek().kind != Kind::word || !is_in_name(peek().text[0])) refuse();
  return take().text;
}

void Tokens::refuse() const { reject("line {}: Quern cannot read '{:.40}' here", peek().line, peek().text); }

}  // namespace quern::trainers::jinja
