#include <charconv>
#include <cstdint>
#include <utility>
#include <vector>

#include <fmt/format.h>
#include <utf8proc.h>

#include <quern/trainers/tokenizer/unicode.h>
#include <quern/trainers/tokenizer/utf8.h>

namespace quern::trainers::tokenizing {
namespace {

constexpr std::pair<std::string_view, std::string_view> added_in_15_and_16[] = {
    {"Lu", "1C89 A7CB-A7CC A7DA A7DC 10D50-10D65"},
    {"Ll", "1C8A A7CD A7DB 10D70-10D85 1DF25-1DF2A"},
    {"Lm", "10D4E 10D6F 16D40-16D42 16D6B-16D6C 1E030-1E06D 1E4EB"},
    {"Lo",
     "105C0-105F3 10D4A-10D4D 10D4F 10EC2-10EC4 1123F-11240 11380-11389 1138B 1138E 11390-113B5 113B7 113D1 113D3 "
     "11BC0-11BE0 11F02 11F04-11F10 11F12-11F33 1342F 13441-13446 13460-143FA 16100-1611D 16D43-16D6A 18CFF 1B132 "
     "1B155 1E4D0-1E4EA 1E5D0-1E5ED 1E5F0 2B739 2EBF0-2EE5D 31350-323AF"},
    {"Mn",
     "897 ECE 10D69-10D6D 10EFC-10EFF 11241 113BB-113C0 113CE 113D0 113D2 113E1-113E2 11F00-11F01 11F36-11F3A "
     "11F40 11F42 11F5A 13440 13447-13455 1611E-16129 1612D-1612F 1E08F 1E4EC-1E4EF 1E5EE-1E5EF"},
    {"Mc",
     "CF3 113B8-113BA 113C2 113C5 113C7-113CA 113CC-113CD 113CF 1171E 11F03 11F34-11F35 11F3E-11F3F 11F41 "
     "1612A-1612C"},
    {"Nd",
     "10D40-10D49 116D0-116E3 11BF0-11BF9 11F50-11F59 16130-16139 16D70-16D79 1CCF0-1CCF9 1E4F0-1E4F9 1E5F1-1E5FA"},
    {"No", "1D2C0-1D2D3"},
    {"Pd", "10D6E"},
    {"Po", "1B4E-1B4F 1B7F 113D4-113D5 113D7-113D8 11B00-11B09 11BE1 11F43-11F4F 16D6D-16D6F 1E5FF"},
    {"Sm", "10D8E-10D8F"},
    {"So",
     "2427-2429 2FFC-2FFF 31E4-31E5 31EF 1CC00-1CCEF 1CD00-1CEB3 1F6DC 1F774-1F776 1F77B-1F77F 1F7D9 1F8B2-1F8BB "
     "1F8C0-1F8C1 1FA75-1FA77 1FA87-1FA89 1FA8F 1FAAD-1FAAF 1FABB-1FABF 1FAC6 1FACE-1FACF 1FADA-1FADC 1FADF "
     "1FAE8-1FAE9 1FAF7-1FAF8 1FBCB-1FBEF"},
    {"Cf", "13439-1343F"},
};

/// U+0295 is old, but changed its category.
constexpr std::string_view added_in_17 =
    "295 88F C5C CDC 1ACF-1ADD 1AE0-1AEB 20C1 2B96 A7CE-A7CF A7D2 A7D4 A7F1 FBC3-FBD2 FD90-FD91 FDC8-FDCE "
    "10940-10959 10EC5-10EC7 10ED0-10ED8 10EFA-10EFB 11B60-11B67 11DB0-11DDB 11DE0-11DE9 16EA0-16EB8 16EBB-16ED3 "
    "16FF2-16FF6 187F8-187FF 18D09-18D1E 18D80-18DF2 1CCFA-1CCFC 1CEBA-1CED0 1CEE0-1CEF0 1E6C0-1E6DE 1E6E0-1E6F5 "
    "1E6FE-1E6FF 1F6D8 1F777-1F77A 1F8D0-1F8D8 1FA54-1FA57 1FA8A 1FA8E 1FAC8 1FACD 1FAEA 1FAEF 1FBFA 2B73A-2B73F "
    "2CEA2-2CEAD 323B0-33479";

constexpr std::string_view normalized_since_10 =
    "7FD 898-89F 8CA-8D3 9FE C3C D3B-D3C EBA 1715 1ABF-1ACE 1DF6-1DFA 32FF A7F2-A7F4 A82C AB69 10781-10785 "
    "10787-107B0 107B2-107BA 10D24-10D27 10EAB-10EAC 10F46-10F50 10F82-10F85 11070 1133B 1145E 11839-1183A 11938 "
    "1193D-1193E 11943 119E0 11A34 11A47 11A99 11D42 11D44-11D45 11D97 16FF0-16FF1 1E130-1E136 1E2AE 1E2EC-1E2EF "
    "1F16C 1FBF0-1FBF9";

struct Lowercase {
  char32_t first;
  char32_t last;
  char32_t first_lower;
};
constexpr Lowercase lowercase_since_16[] = {
    {0x1C89, 0x1C89, 0x1C8A},    {0xA7CB, 0xA7CB, 0x264},     {0xA7CC, 0xA7CC, 0xA7CD}, {0xA7CE, 0xA7CE, 0xA7CF},
    {0xA7D2, 0xA7D2, 0xA7D3},    {0xA7D4, 0xA7D4, 0xA7D5},    {0xA7DA, 0xA7DA, 0xA7DB}, {0xA7DC, 0xA7DC, 0x19B},
    {0x10D50, 0x10D65, 0x10D70}, {0x16EA0, 0x16EB8, 0x16EBB},
};

void for_each_range(std::string_view ranges, const auto& visit) {
  const char* end = ranges.data() + ranges.size();
  for (const char* at = ranges.data(); at != end;) {
    uint32_t first = 0;
    at = std::from_chars(*at == ' ' ? at + 1 : at, end, first, 16).ptr;
    uint32_t last = first;
    if (at != end && *at == '-') at = std::from_chars(at + 1, end, last, 16).ptr;
    visit(first, last);
  }
}

class CharacterSet {
 public:
  CharacterSet& add(std::string_view ranges) {
    for_each_range(ranges, [&](uint32_t first, uint32_t last) {
      if (last >= members_.size()) members_.resize(last + 1);
      for (uint32_t code = first; code <= last; ++code) members_[code] = true;
    });
    return *this;
  }

  bool has(char32_t code) const { return code < members_.size() && members_[code]; }

 private:
  std::vector<bool> members_;
};

CharacterSet added_since_15() {
  CharacterSet set;
  for (const auto& [category, ranges] : added_in_15_and_16) set.add(ranges);
  return set.add(added_in_17);
}

}  // namespace

bool has_recent_characters(std::string_view text) {
  static const CharacterSet recent = added_since_15();
  for (size_t at = 0; at < text.size(); ++at) {
    if (byte_of(text[at]) >= 0xCA && recent.has(character_at(text, at).code)) return true;
  }
  return false;
}

std::string recent_characters(std::string_view category) {
  std::string members;
  const auto add = [&](uint32_t first, uint32_t last) {
    members += fmt::format(R"(\x{{{:X}}}-\x{{{:X}}})", first, last);
  };
  for (const auto& [name, ranges] : added_in_15_and_16) {
    if (name.starts_with(category)) for_each_range(ranges, add);
  }
  return members;
}

std::string as_of_unicode_16(std::string_view text) {
  static const CharacterSet newer = CharacterSet().add(added_in_17);
  std::string result;
  for (size_t at = 0; at < text.size();) {
    const auto [code, size] = character_at(text, at);
    append(result, !newer.has(code) ? code : size == 2 ? 0x296 : size == 3 ? 0x2FE0 : 0x50000);
    at += size;
  }
  return result;
}

bool escapes_normalization(char32_t code) {
  static const CharacterSet unknown = added_since_15().add(normalized_since_10);
  return unknown.has(code);
}

void append_lowercase(std::string& text, char32_t code) {
  char32_t lower = utf8proc_tolower(static_cast<utf8proc_int32_t>(code));
  for (const auto& [first, last, first_lower] : lowercase_since_16) {
    if (code >= first && code <= last) lower = first_lower + (code - first);
  }
  append(text, lower);
  if (code == 0x130) append(text, 0x307);  // a dotted capital I keeps its dot
}

}  // namespace quern::trainers::tokenizing
