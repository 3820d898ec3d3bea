#include <algorithm>
#include <utility>

#include <quern/core/error.h>
#include <quern/trainers/tokenizer/bpe.h>
#include <quern/trainers/tokenizer/utf8.h>

namespace quern::trainers::tokenizing {
namespace {

constexpr size_t max_word_bytes = size_t{1} << 28;

/// A merge is written "a b" or ["a", "b"].
std::pair<std::string, std::string> halves_of(const Node& merge) {
  if (merge.is_list() && merge.size() == 2) {
    const std::vector<Node> halves = merge.items();
    return {halves[0].text(), halves[1].text()};
  }
  if (!merge.is_text() || std::ranges::count(merge.text(), ' ') != 1) merge.refuse("a merge must name two tokens");
  const size_t space = merge.text().find(' ');
  return {merge.text().substr(0, space), merge.text().substr(space + 1)};
}

}  // namespace

Bpe::Bpe(const Node& model, const Vocabulary& vocabulary, bool byte_level)
    : byte_level_(byte_level), fuse_unknown_(model["fuse_unk"].flag(false)), merges_(model["merges"].size()) {
  model["dropout"].lacks("BPE dropout");
  model["continuing_subword_prefix"].lacks("subword prefixes");
  model["end_of_word_suffix"].lacks("word suffixes");
  if (!model["unk_token"].is_null()) {
    unknown_ = vocabulary.find(model["unk_token"].text());
    if (!unknown_) model["unk_token"].refuse("it must be in model.vocab");
  }

  const bool ignore_merges = model["ignore_merges"].flag(false);
  for (const auto& [spelling, id] : vocabulary.ids) {
    const std::optional<std::string> text = byte_level ? from_byte_level(spelling) : spelling;
    if (!text) continue;
    if (ignore_merges) whole_words_.emplace(*text, id);
    if (!is_one_character(spelling)) continue;
    const char32_t symbol = byte_level ? byte_of(text->front()) : character_at(spelling, 0).code;
    if (symbol >= symbols_.size()) symbols_.resize(symbol + 1, none);
    symbols_[symbol] = id;
  }

  const bool byte_fallback = model["byte_fallback"].flag(false);
  for (int byte = 0; byte < 256; ++byte) {
    fallback_[byte] = byte_fallback ? vocabulary.find(fallback_spelling(byte)).value_or(none) : none;
    if (byte_level && fallback_[byte] != none && id_of(byte) == none) {
      model["byte_fallback"].refuse("Quern has no byte fallback for a ByteLevel vocabulary that lacks some bytes");
    }
  }

  if (!byte_level && !ignore_merges) {
    for (const std::string_view text : {"\u2581", " ", "\n"}) {
      if (vocabulary.find(text)) {
        separators_.push_back({text, std::string(text)});
      } else if (text.size() == 1 && fallback_[byte_of(text[0])] != none) {
        separators_.push_back({text, fallback_spelling(text[0])});
      }
    }
  }
  read_merges(model["merges"], vocabulary);
}

void Bpe::read_merges(const Node& merges, const Vocabulary& vocabulary) {
  if (!merges.is_list()) merges.refuse("it must be a list");
  merges.for_each_item([&](const Node& merge) {
    const auto known = [&](const std::string& spelling) {
      const std::optional<int32_t> id = vocabulary.find(spelling);
      if (!id) merge.refuse(fmt::format("\"{:.100}\" is not in model.vocab", spelling));
      return *id;
    };
    const auto [left, right] = halves_of(merge);
    const std::array ids{known(left), known(right), known(left + right)};
    merges_.add(ids[0], ids[1], ids[2]);
    for (Separator& separator : separators_) {
      if (right.starts_with(separator.spelling)) separator.joins.set(byte_of(left.back()));
    }
  });
}

void Bpe::split(const Piece& word, const Chain& next) const {
  const std::string_view text = word.text;
  size_t begin = 0;
  for (size_t at = 1; at < text.size(); ++at) {
    for (const Separator& separator : separators_) {
      if (text[at] != separator.text[0] || !text.substr(at).starts_with(separator.text)) continue;
      if (separator.joins[byte_of(text[at - 1])] || id_of(character_before(text, at).code) == none) continue;
      next(word.slice(std::exchange(begin, at), at));
    }
  }
  next(word.slice(begin, text.size()));
}

void Bpe::encode(std::string_view word, std::vector<Token>& tokens, MergeScratch& scratch) const {
  if (word.size() > max_word_bytes) {
    reject("the text has a word of {} bytes, and the limit is {}", word.size(), max_word_bytes);
  }
  tokens.clear();
  if (const std::optional<int32_t> id = find_id(whole_words_, word)) {
    tokens.push_back({*id, 0});
    return;
  }
  spell(word, tokens);
  merges_.apply(tokens, scratch);
}

int64_t Bpe::lost_bytes(std::string_view word) const {
  int64_t lost = 0;
  for (size_t at = 0; !unknown_ && at < word.size();) {
    const auto [symbol, size] = byte_level_ ? Character{byte_of(word[at]), 1} : character_at(word, at);
    if (id_of(symbol) == none && !has_fallback(word.substr(at, size))) lost += size;
    at += size;
  }
  return lost;
}

bool Bpe::has_fallback(std::string_view bytes) const {
  return std::ranges::all_of(bytes, [&](char byte) { return fallback_[byte_of(byte)] != none; });
}

// As in the library, a symbol vanishes if there is no unknown token, and bytes overtake an unknown token before them.
void Bpe::spell(std::string_view word, std::vector<Token>& tokens) const {
  std::optional<uint32_t> unknown_start;
  const auto flush_unknown = [&] {
    if (unknown_start)
      tokens.push_back({*unknown_, std::max(*unknown_start, tokens.empty() ? 0 : tokens.back().start)});
    unknown_start.reset();
  };

  for (uint32_t at = 0; at < word.size();) {
    const auto [symbol, size] = byte_level_ ? Character{byte_of(word[at]), 1} : character_at(word, at);
    if (id_of(symbol) != none) {
      flush_unknown();
      tokens.push_back({id_of(symbol), at});
    } else if (has_fallback(word.substr(at, size))) {
      for (uint32_t i = at; i < at + size; ++i) tokens.push_back({fallback_[byte_of(word[i])], i});
    } else if (unknown_ && !(fuse_unknown_ && unknown_start)) {
      flush_unknown();
      unknown_start = at;
    }
    at += size;
  }
  flush_unknown();
}

}  // namespace quern::trainers::tokenizing
