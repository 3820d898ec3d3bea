#pragma once

#include <filesystem>
#include <memory>
#include <optional>

#include <quern/trainers/config/config.h>
#include <quern/trainers/data/token_index.h>

namespace quern::trainers {

/// The tokens of one file, in place. Copies share them.
struct TokenFile {
  std::filesystem::path path;
  TokenArray tokens;
  std::optional<MegatronIndex> index;
  std::shared_ptr<const void> owner;  ///< of the memory that the two above point into

  /// A .bin file: Megatron's if an .idx lies beside it, llm.c's if it has that header, or else bare tokens.
  static TokenFile open(const std::filesystem::path& path, std::optional<TokenType> bare_type);
  static TokenFile megatron(const std::filesystem::path& path);
  /// Text, with each byte a token.
  static TokenFile bytes(const std::filesystem::path& path);

  std::filesystem::path index_path() const { return std::filesystem::path(path).replace_extension(".idx"); }
};

}  // namespace quern::trainers
