#include <algorithm>
#include <array>
#include <utility>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <quern/core/error.h>
#include <quern/trainers/tokenizer/pattern.h>
#include <quern/trainers/tokenizer/unicode.h>
#include <quern/trainers/tokenizer/utf8.h>

namespace quern::trainers::tokenizing {
namespace {

/// No test on a few words could show that a regex is local: /"[^"]*"/ depends on every quote since the start.
bool is_known_local(std::string_view source) {
  static const std::vector<std::string> known = [] {
    const std::string ending = R"((?i:'s|'t|'re|'ve|'m|'ll|'d))";
    const std::string lead = R"([^\r\n\p{L}\p{N}]?)";
    const std::string spaces = R"(|\s*[\r\n]+|\s+(?!\S)|\s+)";
    const auto by_case = [&](const std::string& end) {
      return fmt::format("{0}{1}*{2}+{3}|{0}{1}+{2}*{3}", lead, R"([\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}])",
                         R"([\p{Ll}\p{Lm}\p{Lo}\p{M}])", end);
    };
    return std::vector<std::string>{
        std::string(gpt2_words),
        std::string(any_digit),
        ending + "|" + lead + R"(\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*)" + spaces,  // Llama 3
        ending + "|" + lead + R"(\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*)" + spaces,       // Qwen2 and Qwen3
        by_case("") + R"(|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*)" + spaces,                    // Mistral's Tekken
        by_case(ending + "?") + R"(|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*)" + spaces,     // o200k
        // DeepSeek-V3's three
        R"(\p{N}{1,3})",
        "[\u4E00-\u9FA5\u3040-\u309F\u30A0-\u30FF]+",
        R"([!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*)" +
            spaces,
    };
  }();
  return std::ranges::contains(known, replace_all(replace_all(source, "\r", R"(\r)"), "\n", R"(\n)"));
}

std::string describe(int error) {
  std::array<PCRE2_UCHAR, 256> message{};
  pcre2_get_error_message(error, message.data(), message.size());
  return reinterpret_cast<const char*>(message.data());
}

std::shared_ptr<const pcre2_code> compile(const std::string& regex) {
  constexpr uint32_t options = PCRE2_UTF | PCRE2_UCP | PCRE2_NO_AUTO_CAPTURE;
  int error = 0;
  PCRE2_SIZE offset = 0;
  const std::shared_ptr<pcre2_code> code(
      pcre2_compile(reinterpret_cast<PCRE2_SPTR>(regex.data()), regex.size(), options, &error, &offset, nullptr),
      pcre2_code_free);
  if (code) error = pcre2_jit_compile(code.get(), PCRE2_JIT_COMPLETE);
  if (error != 0) reject("PCRE2 cannot compile it: {}", describe(error));
  return code;
}

}  // namespace

Pattern Pattern::literal(std::string text) {
  Pattern pattern;
  pattern.local_ = is_one_character(text);
  pattern.literal_ = std::move(text);
  return pattern;
}

Pattern Pattern::regex(std::string_view source) {
  Pattern pattern;
  pattern.code_ = compile(translate_regex(source, false));
  pattern.recent_code_ = compile(translate_regex(source, true));
  pattern.local_ = is_known_local(source);
  pattern.knows_unicode_17_ = source == any_digit;
  return pattern;
}

Pattern Pattern::read(const Node& node) {
  const bool is_literal = node["Regex"].is_null();
  const Node source = node[is_literal ? "String" : "Regex"];
  if (source.text().empty()) source.refuse("a pattern cannot be empty");
  try {
    return is_literal ? literal(source.text()) : regex(source.text());
  } catch (const InputError& error) {
    source.refuse(error.what());
  }
}

Pattern::Search::Search(const Pattern& pattern, std::string_view text)
    : literal_(pattern.literal_), code_(pattern.code_.get()), text_(text) {
  if (code_ == nullptr || !has_recent_characters(text)) return;
  code_ = pattern.recent_code_.get();
  if (!pattern.knows_unicode_17_) text_ = stand_in_ = as_of_unicode_16(text);
}

std::optional<ByteRange> Pattern::Search::next() {
  std::optional<ByteRange> match = find();
  // As in Oniguruma, an empty match does not count right after another match.
  if (match && after_match_ && match->end == from_) {
    if (from_ == text_.size()) return std::nullopt;
    from_ += character_at(text_, from_).size;
    match = find();
  }
  if (match) from_ = match->end;
  after_match_ = true;
  return match;
}

std::optional<ByteRange> Pattern::Search::find() const {
  if (code_ == nullptr) {
    const size_t at = text_.find(literal_, from_);
    if (at == std::string_view::npos) return std::nullopt;
    return ByteRange{at, at + literal_.size()};
  }
  thread_local const std::shared_ptr<pcre2_match_data> data(pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  const int status =
      pcre2_jit_match(code_, reinterpret_cast<PCRE2_SPTR>(text_.data()), text_.size(), from_, 0, data.get(), nullptr);
  if (status == PCRE2_ERROR_NOMATCH) return std::nullopt;
  if (status < 0) reject("the tokenizer's regex cannot cope with this text: {}", describe(status));
  const PCRE2_SIZE* match = pcre2_get_ovector_pointer(data.get());
  return ByteRange{match[0], match[1]};
}

}  // namespace quern::trainers::tokenizing
