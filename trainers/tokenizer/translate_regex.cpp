// tokenizer.json holds regexes for Oniguruma. Only syntax that is known to mean the same in PCRE2 is let through.
#include <algorithm>
#include <cctype>

#include <quern/core/error.h>
#include <quern/trainers/tokenizer/pattern.h>
#include <quern/trainers/tokenizer/unicode.h>

namespace quern::trainers::tokenizing {
namespace {

// PCRE2's own \s also takes U+180E.
constexpr std::string_view spaces =
    R"(\t-\r \x{85}\x{A0}\x{1680}\x{2000}-\x{200A}\x{2028}\x{2029}\x{202F}\x{205F}\x{3000})";

class Translator {
 public:
  Translator(std::string_view source, bool recent) : rest_(source), recent_(recent) {}

  std::string run() {
    while (!rest_.empty()) {
      if (rest_.front() == '\\') {
        escape();
      } else if (in_class_) {
        member();
      } else {
        atom();
      }
    }
    return result_;
  }

 private:
  std::string_view take(size_t count) {
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(taken.size());
    return taken;
  }

  bool copy(std::string_view text) {
    if (!rest_.starts_with(text)) return false;
    result_ += take(text.size());
    return true;
  }

  [[noreturn]] void refuse() const { reject("Quern lacks the regex syntax at the start of '{:.12}'", rest_); }

  void atom() {
    for (const std::string_view group : {"(?:", "(?i:", "(?=", "(?!", "(?<=", "(?<!", "(?>"}) {
      if (copy(group)) return;
    }
    for (const std::string_view other : {"(?", "(*", "{,", "}+", "}?", "[]", "[^]", "[:"}) {
      if (rest_.starts_with(other)) refuse();
    }
    in_class_ = copy("[");
    if (in_class_) return;
    const std::string_view character = take(1);
    result_ += character == "^" ? "(?m:^)" : character == "$" ? "(?m:$)" : character;
  }

  void member() {
    if (rest_.starts_with("[") || rest_.starts_with("&&")) refuse();
    in_class_ = rest_.front() != ']';
    result_ += take(1);
  }

  void escape() {
    const char kind = rest_.size() > 1 ? rest_[1] : '0';
    const bool negated = kind == 'S' || kind == 'D' || kind == 'P';
    if (negated && in_class_) refuse();
    if (kind == 's' || kind == 'S') {
      add_class(spaces, negated, 2);
    } else if (kind == 'd' || kind == 'D') {
      add_class(category("Nd"), negated, 2);
    } else if (kind == 'p' || kind == 'P') {
      const size_t close = rest_.find('}');
      if ((close != 4 && close != 5) || rest_[2] != '{' || !is_one_of(rest_[3], "LMNPSZ")) refuse();
      add_class(category(rest_.substr(3, close - 3)), negated, close + 1);
    } else if (kind == 'u' && rest_.size() >= 6) {
      result_ += fmt::format(R"(\x{{{}}})", take(6).substr(2));
    } else if (rest_.starts_with(R"(\x{)")) {
      result_ += take(std::max<size_t>(rest_.find('}') + 1, 3));
    } else if (std::isalnum(static_cast<unsigned char>(kind)) == 0 || is_one_of(kind, "tnrfAzZ")) {
      result_ += take(2);
    } else {
      refuse();
    }
  }

  static bool is_one_of(char character, std::string_view set) { return set.contains(character); }

  std::string category(std::string_view name) const {
    return fmt::format(R"(\p{{{}}}{})", name, recent_ ? recent_characters(name) : "");
  }

  void add_class(std::string_view members, bool negated, size_t source_size) {
    result_ += in_class_ ? std::string(members) : fmt::format("[{}{}]", negated ? "^" : "", members);
    take(source_size);
  }

  std::string_view rest_;
  bool recent_;
  bool in_class_ = false;
  std::string result_;
};

}  // namespace

std::string translate_regex(std::string_view source, bool recent) { return Translator(source, recent).run(); }

}  // namespace quern::trainers::tokenizing
