// A text passes the raw added tokens, the normalizer, the normalized added tokens, the pre-tokenizer and the model.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include <quern/trainers/tokenizer/added_tokens.h>
#include <quern/trainers/tokenizer/bpe.h>
#include <quern/trainers/tokenizer/decoder.h>
#include <quern/trainers/tokenizer/sources.h>
#include <quern/trainers/tokenizer/word_cache.h>

namespace quern::trainers::tokenizing {

struct Pipeline {
  Pipeline(const Sources& sources, std::string source_name);

  /// Hands on a valid text's added tokens and the words between them, in order.
  void split(const Piece& text, const TokenSink& added, const PieceSink& word) const;
  void encode(const Piece& text, std::vector<int32_t>& ids, std::vector<size_t>* offsets) const;
  /// Whether what happens at one place in a text depends only on the words around it.
  bool is_local() const;
  const AddedToken* added_token(int32_t id) const;

  std::string name;
  Vocabulary vocabulary;
  Steps normalizer;
  Steps pre_tokenizer;
  Bpe model;
  Decoder decoder;

  std::map<int32_t, AddedToken> added_tokens;
  IdMap added_ids;
  int64_t vocab_size = 0;
  std::map<std::string, int32_t> special_ids;  ///< by key, such as "eos_token"
  std::vector<int32_t> prefix;
  std::vector<int32_t> suffix;
  std::string chat_template;
  TokenizerFiles files;
  uint64_t fingerprint = 0;
  bool is_bytes = false;

 private:
  void read_added_token(const Node& node, std::string_view stated_id);
  void read_special_token(const Sources& sources, const std::string& key);
  std::optional<int32_t> make_special(const Node& node);
  void read_post_processor(const Node& node);
  void prepare_finders();
  uint64_t digest() const;

  AddedTokenFinder raw_finder_;
  AddedTokenFinder normalized_finder_;
  mutable std::mutex mutex_;
  mutable std::vector<std::unique_ptr<WordCache>> idle_caches_;
};

}  // namespace quern::trainers::tokenizing
