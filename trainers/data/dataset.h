#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include <quern/trainers/config/config.h>
#include <quern/trainers/data/samples.h>

namespace quern::trainers {

struct Dataset {
  Samples train;
  std::optional<Samples> validation;
  int64_t steps = 0;               ///< of the whole run; epochs and tokens are rounded up to a whole step
  int64_t validation_batches = 0;  ///< global batches in one evaluation; the last may end in padding
  int64_t truncated = 0;           ///< records that were longer than a sample
  int64_t dropped = 0;

  std::optional<Tokenizer> tokenizer;  ///< empty where the files hold the tokens of an unknown one
  std::string chat_template;           ///< the one that the run's chats are written with, if it has any

  /// What a checkpoint or an export must hold of the tokenizer, if there is one.
  TokenizerFiles tokenizer_files() const { return tokenizer ? tokenizer->files(chat_template) : TokenizerFiles{}; }
};

/// Opens and checks every file, and tokenizes the text that the cache lacks. Throws InputError.
Dataset open_dataset(const Config& config);

}  // namespace quern::trainers
