// A model with its tokenizer, ready to write: on one process, from a Hugging Face folder or from a run's checkpoints.
#pragma once

#include <filesystem>

#include <quern/nn/generate.h>
#include <quern/trainers/tokenizer/tokenizer.h>

namespace quern::trainers {

struct TextModel {
  std::unique_ptr<nn::Decoder> model;
  Tokenizer tokenizer;
  std::vector<int32_t> stop_tokens;
  int64_t window = 0;  ///< the longest text that the model knows

  /// Throws InputError.
  static TextModel load(const std::filesystem::path& folder, const nn::Placement& placement);
};

}  // namespace quern::trainers
