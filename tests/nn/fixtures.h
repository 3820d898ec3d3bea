// The tiny models that scripts/make_fixtures.py records.
#pragma once

#include <array>
#include <filesystem>
#include <string_view>

#include <nlohmann/json.hpp>

#include <quern/core/io/mapped_file.h>
#include <quern/nn/hf/config.h>
#include <quern/nn/model.h>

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

/// One of the "batches" in a training.json.
inline nn::Batch batch_of(const nlohmann::json& batch) {
  const auto tensor = [](const nlohmann::json& rows) {
    std::vector<int32_t> ids;
    for (const nlohmann::json& row : rows) ids.insert(ids.end(), row.begin(), row.end());
    return Tensor::from_ints(ids, {std::ssize(rows), std::ssize(rows.front())});
  };
  return {.inputs = tensor(batch["inputs"]), .targets = tensor(batch["targets"])};
}

}  // namespace quern::testing
