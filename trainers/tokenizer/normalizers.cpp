#include <utility>

#include <quern/core/error.h>
#include <quern/trainers/tokenizer/steps.h>
#include <quern/trainers/tokenizer/unicode.h>
#include <quern/trainers/tokenizer/utf8.h>

namespace quern::trainers::tokenizing {
namespace {

/// NFKC can make a text 11 times as long, and a Metaspace 3 times.
constexpr size_t max_growth = 64;

void lowercase(const Piece& piece, const Chain& next) {
  Rewriter rewriter(piece);
  std::string lower;
  for (size_t at = 0; at < piece.text.size();) {
    const auto [code, size] = character_at(piece.text, at);
    lower.clear();
    append_lowercase(lower, code);
    if (lower != piece.text.substr(at, size)) rewriter.replace(at, at + size, lower);
    at += size;
  }
  next(rewriter.finish());
}

Step strip_step(bool left, bool right) {
  return [=](const Piece& piece, const Chain& next) {
    const size_t begin = left ? skip_space(piece.text, 0) : 0;
    const size_t end = right ? skip_space_back(piece.text, piece.text.size()) : piece.text.size();
    if (begin < end) next(piece.slice(begin, end));
  };
}

}  // namespace

void Rewriter::replace(size_t begin, size_t end, std::string_view with) {
  const size_t last = source_.text.size() - 1;
  if (text_.size() > max_growth * (source_.origin(last) - source_.origin(0) + 16)) {
    reject("the tokenizer's normalizer makes this text more than {} times as long", max_growth);
  }
  keep(begin);
  text_ += with;
  origins_.resize(text_.size(), source_.origin(std::min(begin, last)));
  done_ = end;
  edited_ = true;
}

Piece Rewriter::finish() {
  if (!edited_) return source_;
  keep(source_.text.size());
  return {text_, 0, origins_.data(), source_.continues};
}

void Rewriter::keep(size_t end) {
  text_ += source_.text.substr(done_, end - done_);
  for (; done_ < end; ++done_) origins_.push_back(source_.origin(done_));
}

Step replace_step(Pattern pattern, std::string content) {
  return [pattern = std::move(pattern), content = std::move(content)](const Piece& piece, const Chain& next) {
    Rewriter rewriter(piece);
    Pattern::Search search(pattern, piece.text);
    while (const auto match = search.next()) rewriter.replace(match->begin, match->end, content);
    next(rewriter.finish());
  };
}

Step prepend_step(std::string prefix, std::function<bool(const Piece&)> wanted) {
  return [prefix = std::move(prefix), wanted = std::move(wanted)](const Piece& piece, const Chain& next) {
    Rewriter rewriter(piece);
    if (!piece.continues && wanted(piece)) rewriter.replace(0, 0, prefix);
    next(rewriter.finish());
  };
}

Steps read_normalizer(const Node& node) {
  Steps result;
  for (const Node& stage : stages_of(node, "normalizers")) {
    const std::string& type = stage["type"].text();
    if (type == "NFC" || type == "NFD" || type == "NFKC" || type == "NFKD") {
      result.steps.push_back(unicode_form_step(type[2] == 'K', type.back() == 'C'));
    } else if (type == "Lowercase") {
      result.steps.emplace_back(lowercase);
    } else if (type == "Strip") {
      result.steps.push_back(strip_step(stage["strip_left"].flag(true), stage["strip_right"].flag(true)));
    } else if (type == "Prepend") {
      result.steps.push_back(prepend_step(stage["prepend"].text(), [](const Piece&) { return true; }));
    } else if (type == "Replace") {
      Pattern pattern = Pattern::read(stage["pattern"]);
      // Text that is removed brings distant words together.
      result.local = result.local && pattern.is_local() && !stage["content"].text().empty();
      result.steps.push_back(replace_step(std::move(pattern), stage["content"].text()));
    } else {
      stage["type"].refuse("Quern has NFC, NFD, NFKC, NFKD, Lowercase, Strip, Prepend, Replace and Sequence");
    }
  }
  return result;
}

}  // namespace quern::trainers::tokenizing
