// Normalizers and pre-tokenizers are steps, each of which hands what it makes of a piece of text to the next.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <quern/trainers/tokenizer/json.h>
#include <quern/trainers/tokenizer/pattern.h>

namespace quern::trainers::tokenizing {

/// Text that knows where in the input each of its bytes came from.
struct Piece {
  std::string_view text;
  size_t start = 0;
  const size_t* origins = nullptr;  ///< one for each byte, in place of `start`, once the text has been rewritten
  bool continues = false;           ///< it starts at a cut in a longer text, so nothing is prepended

  static Piece of(std::string_view input, ByteRange range) {
    return {input.substr(range.begin, range.end - range.begin), range.begin, nullptr, range.begin > 0};
  }
  size_t origin(size_t at) const { return origins ? origins[at] : start + at; }
  Piece slice(size_t begin, size_t end) const {
    return {text.substr(begin, end - begin), start + begin, origins ? origins + begin : nullptr,
            continues && begin == 0};
  }
};

/// Edits a piece from left to right, and copies it only if there is an edit.
class Rewriter {
 public:
  explicit Rewriter(const Piece& source) : source_(source) {}

  void replace(size_t begin, size_t end, std::string_view with);
  /// Valid as long as this object.
  Piece finish();

 private:
  void keep(size_t end);

  Piece source_;
  size_t done_ = 0;
  bool edited_ = false;
  std::string text_;
  std::vector<size_t> origins_;
};

struct Chain;
using Step = std::function<void(const Piece&, const Chain& next)>;
using PieceSink = std::function<void(const Piece&)>;

/// Passes a piece through the steps to the sink. Empty pieces vanish.
struct Chain {
  std::span<const Step> steps;
  const PieceSink& sink;

  void operator()(const Piece& piece) const {
    if (piece.text.empty()) return;
    if (steps.empty()) {
      sink(piece);
    } else {
      steps.front()(piece, Chain{steps.subspan(1), sink});
    }
  }
};

struct Steps {
  std::vector<Step> steps;
  bool local = true;        ///< as in `Pattern::is_local`
  bool byte_level = false;  ///< the vocabulary spells bytes as printable characters
};

Steps read_normalizer(const Node& node);
Steps read_pre_tokenizer(const Node& node);

Step replace_step(Pattern pattern, std::string content);
Step prepend_step(std::string prefix, std::function<bool(const Piece&)> wanted);
Step unicode_form_step(bool compatibility, bool compose);

enum class PrependScheme : uint8_t { always, first, never };

/// The settings that the pre-tokenizer and the decoder of this name share.
struct Metaspace {
  explicit Metaspace(const Node& node);

  std::string marker;
  PrependScheme scheme = PrependScheme::always;
};

}  // namespace quern::trainers::tokenizing
