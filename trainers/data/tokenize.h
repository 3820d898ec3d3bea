#pragma once

#include <cstdint>
#include <filesystem>
#include <span>

#include <quern/trainers/data/files.h>

namespace quern::trainers {

struct Tokenized {
  int64_t documents = 0;
  int64_t values = 0;
};

/// Tokenizes files of text or records on all cores, into Megatron's PREFIX.bin and PREFIX.idx. A text file is one
/// document, and so is each record. The index appears last. Shows its progress on stderr.
Tokenized tokenize(std::span<const DataFile> files, const DataConfig& data, int64_t vocab_size,
                   const std::filesystem::path& prefix);

}  // namespace quern::trainers
