// Normalises a character and its marks at a time, so that offsets survive. utf8proc's own loop would lose them, and
// sorts a long run of marks in quadratic time.
#include <algorithm>
#include <array>

#include <utf8proc.h>

#include <quern/trainers/tokenizer/steps.h>
#include <quern/trainers/tokenizer/unicode.h>
#include <quern/trainers/tokenizer/utf8.h>

namespace quern::trainers::tokenizing {
namespace {

int combining_class(int32_t code) { return utf8proc_get_property(code)->combining_class; }

/// Only marks and Hangul's vowels and final consonants interact with what precedes them.
bool attaches(int32_t code) {
  const utf8proc_category_t category = utf8proc_category(code);
  return (category >= UTF8PROC_CATEGORY_MN && category <= UTF8PROC_CATEGORY_ME) || (code >= 0x1161 && code <= 0x1175) ||
         (code >= 0x11A8 && code <= 0x11C2);
}

class Normalizer {
 public:
  Normalizer(const Piece& piece, bool compatibility, bool compose)
      : text_(piece.text), rewriter_(piece), compatibility_(compatibility), compose_(compose) {}

  Piece run() {
    for (size_t at = 0; at < text_.size();) {
      const auto [code, size] = character_at(text_, at);
      const bool plain = code < 0x80 && (at + 1 == text_.size() || byte_of(text_[at + 1]) < 0x80);
      if (plain || escapes_normalization(code)) {
        flush(at);
      } else {
        add(static_cast<int32_t>(code), at);
      }
      at += size;
    }
    flush(text_.size());
    return rewriter_.finish();
  }

 private:
  void add(int32_t code, size_t at) {
    std::array<int32_t, 32> parts;  // the longest decomposition has 18
    const auto options = compatibility_ ? UTF8PROC_DECOMPOSE | UTF8PROC_COMPAT : int{UTF8PROC_DECOMPOSE};
    const auto count =
        utf8proc_decompose_char(code, parts.data(), parts.size(), static_cast<utf8proc_option_t>(options), nullptr);
    if (!attaches(parts[0])) flush(at);
    if (cluster_.empty()) begin_ = at;
    cluster_.insert(cluster_.end(), parts.begin(), parts.begin() + count);
  }

  void flush(size_t end) {
    if (cluster_.empty()) return;
    for (auto run = cluster_.begin(); run != cluster_.end();) {
      const auto run_end =
          std::find_if(run + 1, cluster_.end(), [](int32_t code) { return combining_class(code) == 0; });
      const auto by_class = [](int32_t a, int32_t b) { return combining_class(a) < combining_class(b); };
      if (!std::is_sorted(run, run_end, by_class)) std::stable_sort(run, run_end, by_class);
      run = run_end;
    }
    if (compose_ && cluster_.size() > 1) {
      const auto options = static_cast<utf8proc_option_t>(UTF8PROC_COMPOSE | UTF8PROC_STABLE);
      cluster_.resize(utf8proc_normalize_utf32(cluster_.data(), std::ssize(cluster_), options));
    }
    normal_.clear();
    for (const int32_t code : cluster_) append(normal_, code);
    if (normal_ != text_.substr(begin_, end - begin_)) rewriter_.replace(begin_, end, normal_);
    cluster_.clear();
  }

  std::string_view text_;
  Rewriter rewriter_;
  bool compatibility_;
  bool compose_;
  std::vector<int32_t> cluster_;
  size_t begin_ = 0;
  std::string normal_;
};

}  // namespace

Step unicode_form_step(bool compatibility, bool compose) {
  return [=](const Piece& piece, const Chain& next) { next(Normalizer(piece, compatibility, compose).run()); };
}

}  // namespace quern::trainers::tokenizing
