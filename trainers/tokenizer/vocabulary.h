#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include <quern/trainers/tokenizer/json.h>

namespace quern::trainers::tokenizing {

struct TextHash : std::hash<std::string_view> {
  using is_transparent = void;
};
using IdMap = std::unordered_map<std::string, int32_t, TextHash, std::equal_to<>>;

inline std::optional<int32_t> find_id(const IdMap& ids, std::string_view text) {
  const auto found = ids.find(text);
  return found == ids.end() ? std::nullopt : std::optional(found->second);
}

/// The model's tokens, without the added ones.
struct Vocabulary {
  explicit Vocabulary(const Node& vocab);

  std::optional<int32_t> find(std::string_view spelling) const { return find_id(ids, spelling); }

  IdMap ids;
  std::vector<std::string> spellings;  ///< empty for an id that has no token
};

/// The bytes that a byte-level token stands for, unless it has a character outside that alphabet.
std::optional<std::string> from_byte_level(std::string_view spelling);

/// How a vocabulary with byte fallback spells a byte: <0x0A>.
std::string fallback_spelling(uint8_t byte);

}  // namespace quern::trainers::tokenizing
