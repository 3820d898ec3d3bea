#include <fmt/format.h>

#include <quern/trainers/tokenizer/utf8.h>
#include <quern/trainers/tokenizer/vocabulary.h>

namespace quern::trainers::tokenizing {

Vocabulary::Vocabulary(const Node& vocab) {
  constexpr int64_t max_unused_ids = 65536;
  if (vocab.size() == 0) vocab.refuse("it must give each token's id");
  ids.reserve(vocab.size());
  vocab.for_each_member([&](const std::string& spelling, const Node& value) {
    const size_t id = value.integer(std::ssize(vocab) + max_unused_ids);
    if (id >= spellings.size()) spellings.resize(id + 1);
    if (!spellings[id].empty()) value.refuse(fmt::format("that is already the id of \"{}\"", spellings[id]));
    if (spelling.empty()) value.refuse("a token cannot be empty");
    spellings[id] = spelling;
    ids.emplace(spelling, id);
  });
}

std::optional<std::string> from_byte_level(std::string_view spelling) {
  // Printable bytes stand for themselves, and the others follow in order from U+0100.
  static const std::vector<int> byte_of_code = [] {
    std::vector<int> table(256, -1);
    for (int byte = 0; byte < 256; ++byte) {
      if ((byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD)) {
        table[byte] = byte;
      } else {
        table.push_back(byte);
      }
    }
    return table;
  }();
  std::string bytes;
  for (size_t at = 0; at < spelling.size();) {
    const auto [code, size] = character_at(spelling, at);
    if (code >= byte_of_code.size() || byte_of_code[code] < 0) return std::nullopt;
    bytes += static_cast<char>(byte_of_code[code]);
    at += size;
  }
  return bytes;
}

std::string fallback_spelling(uint8_t byte) { return fmt::format("<0x{:02X}>", byte); }

}  // namespace quern::trainers::tokenizing
