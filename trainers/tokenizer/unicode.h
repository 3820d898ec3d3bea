// The `tokenizers` library matches with Unicode 16, lowercases with 17 and normalises with 9, while PCRE2 10.42
// knows 14 and utf8proc 2.8 knows 15. These functions make up the difference.
#pragma once

#include <string>
#include <string_view>

namespace quern::trainers::tokenizing {

/// Whether the text has a character that was added in Unicode 15 or 16.
bool has_recent_characters(std::string_view text);
/// Those of a general category, such as "L" or "Lu", as they would stand in a regex's character class.
std::string recent_characters(std::string_view category);

/// Whether the character is too new for the library to decompose or reorder it.
bool escapes_normalization(char32_t code);

/// Appends the character in lower case.
void append_lowercase(std::string& text, char32_t code);

}  // namespace quern::trainers::tokenizing
