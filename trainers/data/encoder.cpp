#include <algorithm>
#include <utility>

#include <quern/trainers/config/value.h>
#include <quern/trainers/config/yaml.h>
#include <quern/trainers/data/encoder.h>
#include <quern/trainers/data/samples.h>
#include <quern/trainers/tokenizer/utf8.h>

namespace quern::trainers {
namespace {

constexpr size_t piece_bytes = 1 << 19;

size_t end_of_token(std::span<const size_t> offsets, size_t index, size_t text_size) {
  return index + 1 < offsets.size() ? offsets[index + 1] : text_size;
}

/// A token is scored if any of it lies in a scored range, as " yes" does after the separator " ".
std::vector<int32_t> labels_of(std::span<const int32_t> ids, std::span<const size_t> offsets,
                               const RenderedChat& marked) {
  std::vector<int32_t> labels(ids.size(), unscored);
  auto range = marked.scored.begin();
  for (size_t i = 0; i < ids.size(); ++i) {
    while (range != marked.scored.end() && range->end <= offsets[i]) ++range;
    if (range == marked.scored.end()) break;
    if (offsets[i] >= range->begin || end_of_token(offsets, i, marked.text.size()) > range->begin) labels[i] = ids[i];
  }
  return labels;
}

}  // namespace

void UnknownCount::add(const UnknownCount& other) {
  tokens += other.tokens;
  unknown_tokens += other.unknown_tokens;
  bytes += other.bytes;
  unknown_bytes += other.unknown_bytes;
}

double UnknownCount::fraction() const {
  const auto share = [](int64_t part, int64_t whole) {
    return part == 0 ? 0 : static_cast<double>(part) / static_cast<double>(whole);
  };
  return std::max(share(unknown_tokens, tokens), share(unknown_bytes, bytes));
}

Encoder::Encoder(FileKind kind, const DataConfig& data, int64_t vocab_size)
    : kind_(kind), data_(data), vocab_size_(vocab_size) {
  if (kind == FileKind::labelled) return;
  const Tokenizer& tokenizer = data.tokenizer.value();
  vocab_size_ = std::min(vocab_size, tokenizer.vocab_size());
  if (kind == FileKind::chats) {
    chat_.emplace(tokenizer, data.chat_format);
  } else if (kind != FileKind::text && !tokenizer.eos()) {
    reject("each record must end in EOS, but {} names none; put a tokenizer_config.json with an eos_token beside it",
           tokenizer.name());
  }
}

int64_t Encoder::width() const { return is_packed(kind_) || vocab_size_ > 1 << 16 ? 4 : 2; }

std::string Encoder::settings() const {
  std::string text = fmt::format("{} {}", std::to_underlying(kind_), vocab_size_);
  if (kind_ == FileKind::labelled) return text;
  const Tokenizer& tokenizer = data_.tokenizer.value();
  text +=
      fmt::format(" {} {} {} ", tokenizer.fingerprint(), tokenizer.bos().value_or(-1), tokenizer.eos().value_or(-1));
  if (kind_ != FileKind::text) text += quote(data_.prompt_field) + quote(data_.response_field);
  if (kind_ == FileKind::pairs) text += quote(data_.separator);
  return chat_ ? text + chat_->source() : text;
}

std::vector<ByteRange> Encoder::cut(std::string_view text) const {
  if (kind_ == FileKind::text) return data_.tokenizer->cut(text, piece_bytes);
  std::vector<ByteRange> pieces;
  for (size_t begin = 0; begin < text.size(); begin = pieces.back().end) {
    pieces.push_back({begin, std::min(text.find('\n', begin + piece_bytes), text.size() - 1) + 1});
  }
  return pieces;
}

Encoded Encoder::encode(const std::filesystem::path& path, std::string_view text, ByteRange piece) const {
  Encoded out;
  if (kind_ != FileKind::text) {
    for_each_record(path, text, piece, [&](std::string_view line) {
      add_record(parse_record(line, data_), out);
      out.ends.push_back(std::ssize(out.values));
      return true;
    });
    return out;
  }
  const Tokenizer& tokenizer = data_.tokenizer.value();
  const std::string_view own = text.substr(piece.begin, piece.end - piece.begin);
  if (piece.begin == 0) out.values.append_range(tokenizer.prefix());
  try {
    tokenizer.encode_piece(text, piece, out.values);
  } catch (const InputError& error) {
    reject("{}:{}: {}", path.string(), line_at(text, piece.begin + tokenizing::valid_prefix(own)), error.what());
  }
  count_unknown(own, out.values, out.unknown);
  if (piece.end == text.size()) {
    out.values.append_range(tokenizer.suffix());
    out.ends.push_back(std::ssize(out.values));
  }
  return out;
}

void Encoder::add_record(Record record, Encoded& out) const {
  if (record.kind != kind_) {
    reject("this record has {}, but the file's first has {}; keep each kind of record in a file of its own",
           fields_of(record.kind, data_), fields_of(kind_, data_));
  }
  if (kind_ == FileKind::text_records) {
    data_.tokenizer->encode(record.text, Specials::without, record.ids);
    count_unknown(record.text, record.ids, out.unknown);
  } else if (kind_ != FileKind::labelled) {
    const size_t size = record.text.size();
    const RenderedChat marked =
        chat_ ? chat_->render(record.messages) : RenderedChat{std::move(record.text), {{record.response_begin, size}}};
    std::vector<size_t> offsets;
    data_.tokenizer->encode(marked.text, Specials::without, record.ids, offsets);
    count_unknown(marked.text, record.ids, out.unknown);
    record.labels = labels_of(record.ids, offsets, marked);
  }
  if (kind_ == FileKind::text_records || kind_ == FileKind::pairs) {
    const std::span<const int32_t> prefix = data_.tokenizer->prefix();
    record.ids.insert(record.ids.begin(), prefix.begin(), prefix.end());
    record.ids.push_back(data_.tokenizer->eos().value());
    record.labels.insert(record.labels.begin(), prefix.size(), unscored);
    record.labels.push_back(record.ids.back());
  }
  check_ids(record.ids, "token");
  check_ids(record.labels, "label");
  out.values.append_range(record.ids);
  if (is_packed(kind_)) out.values.append_range(record.labels);
}

void Encoder::count_unknown(std::string_view text, std::span<const int32_t> ids, UnknownCount& count) const {
  const Tokenizer& tokenizer = data_.tokenizer.value();
  count.add({.tokens = std::ssize(ids), .bytes = std::ssize(text), .unknown_bytes = tokenizer.lost_bytes(text)});
  // Where one token is both, it is there as EOS.
  const auto unknown = tokenizer.unknown();
  if (!unknown || unknown == tokenizer.eos() || !std::ranges::contains(ids, *unknown)) return;

  std::vector<int32_t> again;
  std::vector<size_t> offsets;
  tokenizer.encode(text, Specials::without, again, offsets);
  for (size_t i = 0; i < again.size(); ++i) {
    const auto bytes = static_cast<int64_t>(end_of_token(offsets, i, text.size()) - offsets[i]);
    if (again[i] == unknown) count.add({.unknown_tokens = 1, .unknown_bytes = bytes});
  }
}

void Encoder::check_ids(std::span<const int32_t> ids, std::string_view what, int64_t first) const {
  const auto bad = std::ranges::find_if(ids, [&](int32_t id) { return id >= vocab_size_; });
  if (bad == ids.end()) return;
  reject("the {} at position {} is {}, but model.vocab_size is {}; raise it, or check data.tokenizer", what,
         first + (bad - ids.begin()), *bad, vocab_size_);
}

}  // namespace quern::trainers
