// The `tokenizers` library matches with Unicode 16, lowercases with 17 and normalises with 9, while PCRE2 and
// utf8proc know any version from 14 to 17. These functions make up the difference.
#pragma once

#include <string>
#include <string_view>

namespace quern::trainers::tokenizing {

/// Whether the text has a character that was added in Unicode 15 or later.
bool has_recent_characters(std::string_view text);
/// Those of 15 and 16 in a general category, such as "L" or "Lu", as they would stand in a regex's character class.
std::string recent_characters(std::string_view category);
/// Swaps each character of Unicode 17 for one of its length that every version classes as 16 classes it.
std::string as_of_unicode_16(std::string_view text);

/// Whether the character is too new for the library to decompose or reorder it.
bool escapes_normalization(char32_t code);

/// Appends the character in lower case.
void append_lowercase(std::string& text, char32_t code);

}  // namespace quern::trainers::tokenizing
