// What the tests of configs, data and metrics share.
#pragma once

#include <filesystem>
#include <fstream>
#include <sstream>
#include <string>

#include <gmock/gmock.h>

#include <quern/core/error.h>
#include <quern/trainers/config/config.h>

#include "scratch.h"

namespace quern::trainers {

/// A whole config, with one key on each of its lines 2, 4, 5, 7, 8 and 10.
inline const std::string base_yaml = R"(model:
  model_type: llama
data:
  train: a.txt
  seq_len: 4
training:
  steps: 10
  global_batch_size: 6
optimizer:
  lr: 1e-3
)";

/// Matches a call that throws an InputError whose message holds each of `parts`.
template <class... Parts>
auto refused_with(const Parts&... parts) {
  return ::testing::ThrowsMessage<InputError>(::testing::AllOf(::testing::HasSubstr(parts)...));
}

/// Runs each test in an empty working folder of its own.
class InScratchFolder : public ::testing::Test {
 protected:
  InScratchFolder() { current_path(folder_.path()); }
  void TearDown() override { current_path(before_); }

  static std::filesystem::path write(const std::filesystem::path& path, std::string_view content) {
    if (path.has_parent_path()) create_directories(path.parent_path());
    std::ofstream(path, std::ios::binary) << content;
    return path;
  }
  static std::string read(const std::filesystem::path& path) {
    return (std::ostringstream() << std::ifstream(path).rdbuf()).str();
  }

  static Config load(const std::vector<std::string>& overrides = {}, const std::string& yaml = base_yaml) {
    return load_config({write("run.yaml", yaml)}, overrides);
  }
  /// The same, put off for `refused_with`.
  static auto loading(const std::vector<std::string>& overrides, const std::string& yaml = base_yaml) {
    return [=] { load(overrides, yaml); };
  }

 private:
  std::filesystem::path before_ = std::filesystem::current_path();
  testing::Scratch folder_;
};

}  // namespace quern::trainers
