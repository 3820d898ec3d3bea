// A cut is tried at the edges of the short gaps between words. It stands if the text around it falls into the same
// words with the cut as without, which is enough for a pipeline that is local.
#include <algorithm>
#include <utility>

#include <quern/core/error.h>
#include <quern/trainers/tokenizer/pipeline.h>
#include <quern/trainers/tokenizer/utf8.h>

namespace quern::trainers {
namespace {

using namespace tokenizing;

constexpr size_t max_gap = 16;
constexpr int max_tries = 32;

bool is_blank(char byte) { return byte == ' ' || byte == '\n' || byte == '\r' || byte == '\t'; }

class Cutter {
 public:
  Cutter(const Pipeline& pipeline, std::string_view text) : pipeline_(pipeline), text_(text) {
    for (const auto& [id, token] : pipeline.added_tokens) reach_ = std::max(reach_, 4 * token.in_text.size());
  }

  /// A safe cut from `begin` on, but not far past `end`.
  std::optional<size_t> find(size_t begin, size_t end) const {
    int tries = 0;
    for (size_t at = begin; at < end && tries < max_tries; ++at) {
      if (!is_blank(text_[at]) || is_blank(text_[at - 1])) continue;
      ByteRange gap{at, at};
      while (gap.end < text_.size() && gap.end - at <= max_gap && is_blank(text_[gap.end])) ++gap.end;
      if (gap.end == text_.size() || gap.end - at > max_gap) continue;
      if (const auto cut = try_gap(gap)) return cut;
      ++tries;
    }
    return std::nullopt;
  }

 private:
  using Words = std::vector<std::pair<int32_t, std::string>>;

  std::optional<size_t> try_gap(ByteRange gap) const {
    size_t begin = gap.begin - std::min(gap.begin, reach_);
    size_t end = std::min(text_.size(), gap.end + reach_);
    for (int i = 0; i < 3 && begin > 0 && is_continuation(text_[begin]); ++i) --begin;
    for (int i = 0; i < 3 && end < text_.size() && is_continuation(text_[end]); ++i) ++end;
    if (valid_prefix(text_.substr(begin, end - begin)) < end - begin) return std::nullopt;
    if (is_space(character_before(text_, gap.begin).code) || is_space(character_at(text_, gap.end).code)) {
      return std::nullopt;
    }

    const Words whole = words({{begin, end}});
    for (const size_t cut : {gap.begin, gap.end}) {
      if (words({{begin, cut}, {cut, end}}) == whole) return cut;
    }
    return std::nullopt;
  }

  Words words(std::initializer_list<ByteRange> pieces) const {
    Words found;
    for (const ByteRange& piece : pieces) {
      pipeline_.split(
          Piece::of(text_, piece), [&](int32_t id, size_t /*offset*/) { found.emplace_back(id, ""); },
          [&](const Piece& word) { found.emplace_back(-1, word.text); });
    }
    return found;
  }

  const Pipeline& pipeline_;
  std::string_view text_;
  size_t reach_ = 256;
};

}  // namespace

std::vector<ByteRange> Tokenizer::cut(std::string_view text, size_t piece_bytes) const {
  require(piece_bytes > 0, "cannot cut a text into pieces of 0 bytes");
  const Cutter cutter(*pipeline_, text);
  std::vector<ByteRange> pieces;
  size_t begin = 0;
  for (size_t target = piece_bytes; target < text.size() && pipeline_->is_local(); target += piece_bytes) {
    if (target <= begin) continue;
    const auto cut = is_bytes() ? target : cutter.find(target, std::min(text.size(), target + piece_bytes));
    if (cut) pieces.push_back({std::exchange(begin, *cut), *cut});
  }
  if (begin < text.size()) pieces.push_back({begin, text.size()});
  return pieces;
}

}  // namespace quern::trainers
