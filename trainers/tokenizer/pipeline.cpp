#include <utility>

#include <quern/core/error.h>
#include <quern/trainers/tokenizer/pipeline.h>
#include <quern/trainers/tokenizer/utf8.h>

namespace quern::trainers::tokenizing {

void Pipeline::split(const Piece& text, const TokenSink& added, const PieceSink& word) const {
  const Chain pre_tokenize{pre_tokenizer.steps, word};
  const PieceSink normalized = [&](const Piece& piece) { normalized_finder_.split(piece, added, pre_tokenize); };
  raw_finder_.split(text, added, Chain{normalizer.steps, normalized});
}

void Pipeline::encode(const Piece& text, std::vector<int32_t>& ids, std::vector<size_t>* offsets) const {
  const auto add = [&](int32_t id, size_t offset) {
    ids.push_back(id);
    if (offsets) offsets->push_back(offset);
  };
  if (is_bytes) {
    for (size_t at = 0; at < text.text.size(); ++at) add(byte_of(text.text[at]), text.origin(at));
    return;
  }
  if (const size_t at = valid_prefix(text.text); at < text.text.size()) {
    reject("the text is not UTF-8 at byte offset {} (0x{:02X}); save it as UTF-8, or convert it with iconv",
           text.origin(at), byte_of(text.text[at]));
  }

  std::unique_ptr<WordCache> cache;
  if (const std::scoped_lock lock(mutex_); !idle_caches_.empty()) {
    cache = std::move(idle_caches_.back());
    idle_caches_.pop_back();
  }
  if (!cache) cache = std::make_unique<WordCache>();
  split(text, add, [&](const Piece& word) {
    for (const Token& token : cache->encode(model, word.text)) add(token.id, word.origin(token.start));
  });
  const std::scoped_lock lock(mutex_);
  idle_caches_.push_back(std::move(cache));
}

bool Pipeline::is_local() const {
  return normalizer.local && pre_tokenizer.local && raw_finder_.is_local() && normalized_finder_.is_local();
}

const AddedToken* Pipeline::added_token(int32_t id) const {
  const auto found = added_tokens.find(id);
  return found == added_tokens.end() ? nullptr : &found->second;
}

}  // namespace quern::trainers::tokenizing
