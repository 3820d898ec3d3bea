#include <algorithm>
#include <bit>
#include <cstring>

#include <quern/trainers/data/files.h>
#include <quern/trainers/data/token_stream.h>

namespace quern::trainers {
namespace {

static_assert(std::endian::native == std::endian::little, "token files are little-endian");

/// Shared among the files, so that a start takes no longer with more data.
constexpr int64_t tokens_checked_at_start = 1 << 21;

/// Drops what only an editor put there: a byte order mark, and the CR of each CRLF.
std::string clean_text(std::string_view raw) {
  if (raw.starts_with("\xef\xbb\xbf")) raw.remove_prefix(3);
  std::string text;
  text.reserve(raw.size());
  for (size_t cr = raw.find("\r\n"); cr != std::string_view::npos; cr = raw.find("\r\n")) {
    text += raw.substr(0, cr);
    raw.remove_prefix(cr + 1);
  }
  text += raw;
  return text;
}

/// Returns the largest token.
template <class Token>
uint32_t widen(const char* bytes, std::span<int32_t> out) {
  Token largest = 0;
  for (size_t i = 0; i < out.size(); ++i) {
    Token token{};
    std::memcpy(&token, bytes + (i * sizeof(Token)), sizeof(Token));
    largest = std::max(largest, token);
    out[i] = static_cast<int32_t>(token);
  }
  return largest;
}

}  // namespace

std::string_view TokenStream::Part::bytes() const {
  const auto* file = std::get_if<MappedFile>(&content);
  return file != nullptr ? file->text() : std::get<std::string>(content);
}

TokenStream::Part TokenStream::open(const std::filesystem::path& path, const DataConfig& data) {
  const MappedFile file(path);
  check_format(path, file.text(), data.format);
  if (kind_of(path, data.format) == FileKind::text) return {path, clean_text(file.text())};

  if (!data.token_dtype) {
    reject("{} does not say how wide its tokens are; set data.token_dtype to uint16 or uint32", path.string());
  }
  const int64_t token_bytes = data.token_dtype == TokenType::uint16 ? 2 : 4;
  if (std::ssize(file.text()) % token_bytes != 0) {
    reject("{} has {} bytes, which is no whole number of uint{} tokens; it is cut short, or data.token_dtype is wrong",
           path.string(), file.text().size(), 8 * token_bytes);
  }
  return {path, file, token_bytes};
}

TokenStream::TokenStream(const std::vector<std::filesystem::path>& files, const DataConfig& data, int64_t vocab_size)
    : vocab_size_(vocab_size) {
  std::vector<int32_t> prefix;
  for (const auto& path : files) {
    Part part = open(path, data);
    const int64_t tokens = std::ssize(part.bytes()) / part.token_bytes;
    if (tokens == 0) reject("{} is empty", path.string());
    prefix.resize(std::min(tokens, tokens_checked_at_start / std::ssize(files)));
    read(part, 0, prefix);
    part.begin = size();
    part.end = part.begin + tokens;
    parts_.push_back(std::move(part));
  }
}

void TokenStream::read(int64_t first, std::span<int32_t> out) const {
  require(first >= 0 && first + std::ssize(out) <= size(), "cannot read {} tokens from {} on in a stream of {}",
          out.size(), first, size());
  for (auto part = std::ranges::upper_bound(parts_, first, {}, &Part::end); !out.empty(); ++part) {
    const int64_t count = std::min(std::ssize(out), part->end - first);
    read(*part, first - part->begin, out.first(count));
    out = out.subspan(count);
    first += count;
  }
}

void TokenStream::read(const Part& part, int64_t first, std::span<int32_t> out) const {
  const auto copy = part.token_bytes == 2 ? widen<uint16_t> : widen<uint32_t>;
  const bool text = part.token_bytes == 1;
  if ((text ? widen<uint8_t> : copy)(part.bytes().data() + (first * part.token_bytes), out) < vocab_size_) return;

  const auto bad = std::ranges::find_if(out, [&](int32_t token) { return token < 0 || token >= vocab_size_; });
  reject("{}: the token at position {} is {}, but model.vocab_size is {}; {}", part.path.string(),
         first + (bad - out.begin()), static_cast<uint32_t>(*bad), vocab_size_,
         text ? "bytes need 256" : "raise it, or check data.token_dtype");
}

}  // namespace quern::trainers
