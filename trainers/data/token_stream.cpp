#include <algorithm>
#include <utility>

#include <quern/trainers/blaming.h>
#include <quern/trainers/data/token_stream.h>

namespace quern::trainers {
namespace {

/// Shared among the files, so that a start takes no longer with more data.
constexpr int64_t tokens_checked_at_start = 1 << 20;

}  // namespace

TokenStream::TokenStream(std::vector<TokenFile> files, int64_t vocab_size, std::optional<int32_t> eos)
    : files_(std::move(files)), vocab_size_(vocab_size), eos_(eos) {
  std::vector<int32_t> prefix;
  for (const TokenFile& file : files_) {
    prefix.resize(std::min(file.tokens.size(), tokens_checked_at_start / std::ssize(files_)));
    read(file, 0, prefix);
    ends_.push_back(size() + file.tokens.size());
  }
}

void TokenStream::read(int64_t first, std::span<int32_t> out, std::span<int32_t> positions) const {
  require(first >= 0 && first + std::ssize(out) <= size(), "cannot read {} tokens from {} on in a stream of {}",
          out.size(), first, size());
  for (auto end = std::ranges::upper_bound(ends_, first); !out.empty(); ++end) {
    const TokenFile& file = files_[end - ends_.begin()];
    const int64_t within = first - (*end - file.tokens.size());
    const int64_t count = std::min(std::ssize(out), *end - first);
    read(file, within, out.first(count));
    if (!positions.empty()) {
      number(file, within, out.first(count), positions.first(count));
      positions = positions.subspan(count);
    }
    out = out.subspan(count);
    first += count;
  }
}

void TokenStream::read(const TokenFile& file, int64_t first, std::span<int32_t> out) const {
  if (std::cmp_less(file.tokens.read(first, out), vocab_size_)) return;
  for (int64_t position = first;; ++position) {
    if (const uint64_t token = file.tokens.read(position, out.first(1)); std::cmp_greater_equal(token, vocab_size_)) {
      reject("{}: the token at position {} is {}, but model.vocab_size is {}; {}", file.path.string(), position, token,
             vocab_size_, file.tokens.width == 1 ? "bytes need 256" : "raise it, or check data.token_dtype");
    }
  }
}

void TokenStream::number(const TokenFile& file, int64_t first, std::span<const int32_t> tokens,
                         std::span<int32_t> positions) const {
  std::ranges::fill(positions, 1);
  if (file.index) {
    const auto find_starts = [&] { return file.index->starts_within(first, first + std::ssize(tokens)); };
    for (const int64_t start : blaming(file.index_path().native(), find_starts)) positions[start - first] = 0;
  }
  for (size_t i = 0; i < tokens.size(); ++i) {
    const bool starts = i == 0 || positions[i] == 0 || (!file.index && tokens[i - 1] == eos_);
    positions[i] = starts ? 0 : positions[i - 1] + 1;
  }
}

}  // namespace quern::trainers
