// What scripts/make_tokenizer_fixtures.py recorded.
#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include <gmock/gmock.h>
#include <nlohmann/json.hpp>

#include <quern/core/error.h>
#include <quern/core/io/mapped_file.h>
#include <quern/trainers/tokenizer/tokenizer.h>

namespace quern::testing {

inline const std::filesystem::path tokenizer_fixtures = "tests/fixtures/tokenizers";

inline nlohmann::json tokenizer_fixture(const std::filesystem::path& name) {
  return nlohmann::json::parse(MappedFile(tokenizer_fixtures / name).text());
}

inline std::vector<int32_t> ids_of(const trainers::Tokenizer& tokenizer, std::string_view text,
                                   trainers::Specials specials = trainers::Specials::without) {
  std::vector<int32_t> ids;
  tokenizer.encode(text, specials, ids);
  return ids;
}

/// The message of the InputError that `action` throws.
inline std::string refusal_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const InputError& error) {
    return error.what();
  }
  return "nothing was refused";
}

}  // namespace quern::testing
