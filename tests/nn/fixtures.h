// The tiny models that scripts/make_fixtures.py records.
#pragma once

#include <array>
#include <filesystem>
#include <string_view>

#include <quern/core/io/mapped_file.h>
#include <quern/nn/hf/config.h>

namespace quern::testing {

inline constexpr std::array fixture_names{"llama",   "qwen2",     "qwen3",       "gpt2",
                                          "mixtral", "qwen3_moe", "deepseek_v3", "deepseek_v3_plain"};

/// Tests run in the project's root.
inline std::filesystem::path fixture(std::string_view family) {
  return std::filesystem::path("tests/fixtures") / family;
}

inline nn::DecoderConfig config_in(const std::filesystem::path& folder) {
  return nn::hf::parse_config(MappedFile(folder / "config.json").text());
}

}  // namespace quern::testing
