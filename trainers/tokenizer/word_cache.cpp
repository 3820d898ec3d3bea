#include <algorithm>

#include <xxhash.h>

#include <quern/trainers/tokenizer/word_cache.h>

namespace quern::trainers::tokenizing {

std::span<const Token> WordCache::encode(const Bpe& model, std::string_view word) {
  Entry& entry = entries_[XXH3_64bits(word.data(), word.size()) & (entries_.size() - 1)];
  if (word == std::string_view(entry.word.data(), entry.size)) {
    tokens_.resize(entry.count);
    for (size_t i = 0; i < entry.count; ++i) tokens_[i] = {entry.ids[i], entry.starts[i]};
    return tokens_;
  }

  model.encode(word, tokens_, scratch_);
  if (word.size() <= entry.word.size() && tokens_.size() <= entry.ids.size()) {
    std::ranges::copy(word, entry.word.begin());
    entry.size = static_cast<uint8_t>(word.size());
    entry.count = static_cast<uint8_t>(tokens_.size());
    for (size_t i = 0; i < entry.count; ++i) {
      entry.ids[i] = tokens_[i].id;
      entry.starts[i] = static_cast<uint8_t>(tokens_[i].start);
    }
  }
  return tokens_;
}

}  // namespace quern::trainers::tokenizing
