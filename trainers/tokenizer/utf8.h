#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace quern::trainers::tokenizing {

constexpr std::string_view byte_order_mark = "\xEF\xBB\xBF";
constexpr std::string_view replacement_character = "\xEF\xBF\xBD";

constexpr uint8_t byte_of(char byte) { return static_cast<uint8_t>(byte); }
constexpr bool is_continuation(char byte) { return (byte_of(byte) & 0xC0U) == 0x80; }

struct Character {
  char32_t code;
  size_t size;
};

/// The text must be valid there.
inline Character character_at(std::string_view text, size_t at) {
  const uint8_t lead = byte_of(text[at]);
  if (lead < 0x80) return {lead, 1};
  const size_t size = std::countl_one(lead);
  char32_t code = lead & (0x7FU >> size);
  for (size_t i = 1; i < size; ++i) code = code << 6U | (byte_of(text[at + i]) & 0x3FU);
  return {code, size};
}

inline Character character_before(std::string_view text, size_t end) {
  size_t at = end - 1;
  while (is_continuation(text[at])) --at;
  return character_at(text, at);
}

inline bool is_one_character(std::string_view text) {
  return !text.empty() && character_at(text, 0).size == text.size();
}

void append(std::string& text, char32_t code);

/// The number of bytes before the first that starts no whole character.
size_t valid_prefix(std::string_view text);
/// How many bytes at the start of `text`, where no whole character stands, might be the start of one.
size_t partial_character(std::string_view text);

/// Unicode's White_Space.
bool is_space(char32_t code);
/// Where the white space that starts at `at` ends.
size_t skip_space(std::string_view text, size_t at);
/// Where the white space that ends at `end` starts.
size_t skip_space_back(std::string_view text, size_t end);

std::string replace_all(std::string_view text, std::string_view old, std::string_view with);

}  // namespace quern::trainers::tokenizing
