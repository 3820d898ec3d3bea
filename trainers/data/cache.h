// Tokenized text, kept under a hash of its content and of how it was tokenized.
#pragma once

#include <filesystem>
#include <span>
#include <vector>

#include <quern/trainers/data/files.h>
#include <quern/trainers/data/token_file.h>

namespace quern::trainers {

/// Files of one kind that follow one another, and their tokens.
struct CachedGroup {
  std::vector<DataFile> files;
  TokenFile tokens;
};

/// Tokenizes what the cache lacks. Ranks and jobs that ask at once share the work. Small files are grouped.
std::vector<CachedGroup> open_cached(std::span<const DataFile> files, const Config& config);

}  // namespace quern::trainers
