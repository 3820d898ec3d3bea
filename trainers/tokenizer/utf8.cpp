#include <array>

#include <utf8proc.h>

#include <quern/trainers/tokenizer/utf8.h>

namespace quern::trainers::tokenizing {

void append(std::string& text, char32_t code) {
  std::array<utf8proc_uint8_t, 4> bytes{};
  const utf8proc_ssize_t size = utf8proc_encode_char(static_cast<utf8proc_int32_t>(code), bytes.data());
  text.append(reinterpret_cast<const char*>(bytes.data()), size);
}

size_t valid_prefix(std::string_view text) {
  const auto* bytes = reinterpret_cast<const utf8proc_uint8_t*>(text.data());
  utf8proc_ssize_t at = 0;
  while (at < std::ssize(text)) {
    utf8proc_int32_t code = 0;
    const utf8proc_ssize_t size = bytes[at] < 0x80 ? 1 : utf8proc_iterate(bytes + at, std::ssize(text) - at, &code);
    if (size < 0) break;
    at += size;
  }
  return at;
}

size_t partial_character(std::string_view text) {
  for (size_t size = std::min<size_t>(text.size(), 3); size > 0; --size) {
    // Every lead byte allows the lowest or the highest continuation byte after it.
    for (const char filler : {'\x80', '\xBF'}) {
      if (valid_prefix(std::string(text.substr(0, size)).append(3, filler)) > size) return size;
    }
  }
  return 0;
}

bool is_space(char32_t code) {
  return (code >= 0x9 && code <= 0xD) || code == 0x20 || code == 0x85 || code == 0xA0 || code == 0x1680 ||
         (code >= 0x2000 && code <= 0x200A) || code == 0x2028 || code == 0x2029 || code == 0x202F || code == 0x205F ||
         code == 0x3000;
}

size_t skip_space(std::string_view text, size_t at) {
  while (at < text.size() && is_space(character_at(text, at).code)) at += character_at(text, at).size;
  return at;
}

size_t skip_space_back(std::string_view text, size_t end) {
  while (end > 0 && is_space(character_before(text, end).code)) end -= character_before(text, end).size;
  return end;
}

std::string replace_all(std::string_view text, std::string_view old, std::string_view with) {
  std::string result;
  for (size_t at = 0; !old.empty() && (at = text.find(old)) != std::string_view::npos;) {
    result.append(text.substr(0, at)).append(with);
    text.remove_prefix(at + old.size());
  }
  return result.append(text);
}

}  // namespace quern::trainers::tokenizing
