#include <algorithm>

#include <quern/trainers/tokenizer/added_tokens.h>
#include <quern/trainers/tokenizer/utf8.h>

namespace quern::trainers::tokenizing {
namespace {

bool is_word_character(char32_t code) {
  // The ranges are the joiners and the circled and squared letters.
  static const Pattern word = Pattern::regex(
      R"([\p{L}\p{M}\p{Nd}\p{Nl}\p{Pc}\u200C\u200D\u24B6-\u24E9\x{1F130}-\x{1F149}\x{1F150}-\x{1F169}\x{1F170}-\x{1F189}])");
  std::string text;
  append(text, code);
  return Pattern::Search(word, text).next().has_value();
}

bool is_inside_word(std::string_view text, size_t begin, size_t end) {
  return (begin > 0 && is_word_character(character_before(text, begin).code)) ||
         (end < text.size() && is_word_character(character_at(text, end).code));
}

/// Such a token can overlap itself all along a text, as "a a" does in "a a a a".
bool has_several_words(std::string_view content) {
  const size_t end = skip_space_back(content, content.size());
  for (size_t at = skip_space(content, 0); at < end; at += character_at(content, at).size) {
    if (is_space(character_at(content, at).code)) return true;
  }
  return false;
}

}  // namespace

void AddedTokenFinder::add(const AddedToken& token) {
  if (token.in_text.empty()) return;
  int32_t at = 0;
  for (const char byte : token.in_text) {
    at = trie_[at].children.emplace(byte, trie_.size()).first->second;
    if (at == std::ssize(trie_)) trie_.emplace_back();
  }
  if (trie_[at].token < 0) trie_[at].token = static_cast<int32_t>(tokens_.size());
  tokens_.push_back(token);
  starts_token_[byte_of(token.in_text[0])] = true;
  local_ = local_ && !has_several_words(token.in_text);
}

const AddedToken* AddedTokenFinder::longest_at(std::string_view text, size_t at) const {
  const AddedToken* longest = nullptr;
  for (const Branch* branch = trie_.data(); at < text.size(); ++at) {
    const auto child = branch->children.find(text[at]);
    if (child == branch->children.end()) break;
    branch = &trie_[child->second];
    if (branch->token >= 0) longest = &tokens_[branch->token];
  }
  return longest;
}

void AddedTokenFinder::split(const Piece& piece, const TokenSink& found, const Chain& between) const {
  const std::string_view text = piece.text;
  size_t done = 0;
  for (size_t at = 0; at < text.size() && !tokens_.empty();) {
    const AddedToken* token = starts_token_[byte_of(text[at])] ? longest_at(text, at) : nullptr;
    const size_t begin = at;
    at += token ? token->in_text.size() : 1;
    if (!token || (token->single_word && is_inside_word(text, begin, at))) continue;

    // A token of white space can lie in what the last one swallowed.
    size_t start = begin;
    if (token->lstrip) start = begin > done ? done + skip_space_back(text.substr(done), begin - done) : done;
    const size_t end = token->rstrip ? skip_space(text, std::max(at, done)) : at;
    if (start > done) between(piece.slice(done, start));
    if (start < end) found(token->id, piece.origin(start));
    done = end;
  }
  between(piece.slice(done, text.size()));
}

}  // namespace quern::trainers::tokenizing
