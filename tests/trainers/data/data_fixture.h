// What the tests of data share.
#pragma once

#include <numeric>

#include <fmt/ranges.h>

#include <quern/trainers/data/dataset.h>

#include "../scratch_folder.h"

namespace quern::trainers {

class DataTest : public InScratchFolder {
 protected:
  /// Two small tokenizers that add the BOS <s>, which is 1, and have the EOS </s>, which is 2.
  static inline const std::string byte_level = std::filesystem::absolute("tests/fixtures/tokenizers/byte_level");
  static inline const std::string sentencepiece = std::filesystem::absolute("tests/fixtures/tokenizers/sentencepiece");

  template <class Token>
  static std::string bytes_of(const std::vector<Token>& tokens) {
    return {reinterpret_cast<const char*>(tokens.data()), tokens.size() * sizeof(Token)};
  }
  template <class Token>
  static void write_tokens(const std::string& path, const std::vector<Token>& tokens) {
    write(path, bytes_of(tokens));
  }

  static Dataset open(std::vector<std::string> overrides) {
    overrides.insert(overrides.begin(), {"data.shuffle=false", "data.token_dtype=uint16", "run.cache_dir=cache"});
    return open_dataset(load(overrides));
  }
  static auto opening(const std::vector<std::string>& overrides) {
    return [=] { open(overrides); };
  }

  static void write_counting(const std::string& path, size_t count, uint16_t first = 0) {
    std::vector<uint16_t> tokens(count);
    std::ranges::iota(tokens, first);
    write_tokens(path, tokens);
  }
  /// Each token is its own position.
  static Dataset counting(size_t count, std::vector<std::string> overrides = {}) {
    write_counting("count.bin", count);
    overrides.emplace_back("data.train=count.bin");
    return open(overrides);
  }

  static HostBatch batch(const Samples& samples, int64_t first, int64_t count) {
    HostBatch result;
    samples.read(first, count, result);
    return result;
  }
  static HostBatch epoch(const Samples& samples) { return batch(samples, 0, samples.size()); }

  /// A line of a .jsonl file in which all ids are scored.
  static std::string labelled(const std::vector<int32_t>& ids) {
    return fmt::format("{{\"input_ids\": [{0}], \"labels\": [{0}]}}\n", fmt::join(ids, ", "));
  }
};

}  // namespace quern::trainers
