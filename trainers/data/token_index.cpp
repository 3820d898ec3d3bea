#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <limits>

#include <quern/core/error.h>
#include <quern/trainers/data/token_index.h>

namespace quern::trainers {
namespace {

static_assert(std::endian::native == std::endian::little, "token files are little-endian");

using namespace std::string_view_literals;

constexpr std::string_view megatron_magic = "MMIDIDX\0\0"sv;
constexpr size_t megatron_header_bytes = 34;
constexpr uint8_t megatron_int32 = 4;
constexpr uint8_t megatron_uint16 = 8;
/// By the code of the type; 0 for floats and for codes that have none.
constexpr std::array<int64_t, 9> megatron_widths{0, 1, 1, 2, 4, 8, 0, 0, 2};

template <class T>
T load(std::string_view bytes, size_t index = 0) {
  T value{};
  std::memcpy(&value, bytes.data() + index * sizeof(T), sizeof(T));
  return value;
}

template <class T>
void store(std::string& bytes, T value) {
  bytes.append(reinterpret_cast<const char*>(&value), sizeof(T));
}

template <class Token>
uint64_t widen(std::string_view bytes, std::span<int32_t> out) {
  Token largest = 0;
  for (size_t i = 0; i < out.size(); ++i) {
    const auto token = load<Token>(bytes, i);
    largest = std::max(largest, token);
    out[i] = static_cast<int32_t>(token);
  }
  return largest;
}

}  // namespace

uint64_t TokenArray::read(int64_t first, std::span<int32_t> out) const {
  require(first >= 0 && first + std::ssize(out) <= size(), "cannot read {} tokens from {} on in a file of {}",
          out.size(), first, size());
  constexpr std::array copies{widen<uint8_t>, widen<uint16_t>, widen<uint32_t>, widen<uint64_t>};
  return copies.at(std::countr_zero(static_cast<uint64_t>(width)))(bytes.substr(first * width), out);
}

std::optional<TokenArray> llmc_tokens(std::string_view file) {
  constexpr size_t header_bytes = 1024;
  constexpr uint32_t narrow = 20240520;
  constexpr uint32_t wide = 20240801;
  const uint32_t magic = file.size() < 4 ? 0 : load<uint32_t>(file);
  if (magic != narrow && magic != wide) return std::nullopt;
  if (file.size() < header_bytes) reject("it ends within its llm.c header of {} bytes", header_bytes);
  if (const uint32_t version = magic == narrow ? 1 : 7; load<uint32_t>(file, 1) != version) {
    reject("its llm.c header has version {}, but must have {}", load<uint32_t>(file, 1), version);
  }
  const TokenArray tokens{file.substr(header_bytes), magic == narrow ? 2 : 4};
  if (const int64_t count = load<uint32_t>(file, 2); count * tokens.width != std::ssize(tokens.bytes)) {
    reject("its llm.c header promises {} tokens of {} bytes, but {} bytes follow; it is cut short or damaged", count,
           tokens.width, tokens.bytes.size());
  }
  return tokens;
}

MegatronIndex::MegatronIndex(std::string_view index, int64_t data_bytes) : data_bytes_(data_bytes) {
  if (index.starts_with("TNTIDX")) reject("it has Megatron's old lazy format; write it with --dataset-impl mmap");
  if (!index.starts_with(megatron_magic) || index.size() < megatron_header_bytes) {
    reject("it does not start with the header of a Megatron index, which begins MMIDIDX");
  }
  if (const auto version = load<uint64_t>(index.substr(9)); version != 1) {
    reject("the index has version {}, but must have 1", version);
  }
  const auto type = load<uint8_t>(index.substr(17));
  width_ = type < megatron_widths.size() ? megatron_widths.at(type) : 0;
  if (width_ == 0) reject("its tokens have type {}, but must have one of the integer types, 1 to 5 or 8", type);

  const auto sequences = load<uint64_t>(index.substr(18));
  const auto bounds = load<uint64_t>(index.substr(26));
  const std::string_view body = index.substr(megatron_header_bytes);
  if (sequences > body.size() / 12 || bounds > (body.size() - 12 * sequences) / 8) {
    reject("it promises {} sequences and {} document bounds, but has only {} bytes; it is cut short or damaged",
           sequences, bounds, index.size());
  }
  if (sequences == 0 || bounds == 0) reject("it lists no documents");
  pointers_ = body.substr(4 * sequences, 8 * sequences);
  documents_ = body.substr(12 * sequences, 8 * bounds);

  const int64_t last_bytes = load<uint32_t>(body, sequences - 1) * width_;
  const auto last_start = load<int64_t>(pointers_, sequences - 1);
  if (last_start < 0 || last_start != data_bytes - last_bytes || last_start % width_ != 0) {
    reject(
        "its last sequence has {} bytes from byte {} on, but the .bin file has {}; one of the two is cut short, or "
        "they do not belong together",
        last_bytes, last_start, data_bytes);
  }
}

int64_t MegatronIndex::start_of(int64_t document) const {
  const auto sequence = load<uint64_t>(documents_, document);
  const size_t sequences = pointers_.size() / 8;
  const int64_t byte = sequence < sequences ? load<int64_t>(pointers_, sequence) : data_bytes_;
  if (sequence > sequences || byte < 0 || byte > data_bytes_) {
    reject("it is damaged: document {} starts outside the .bin file", document);
  }
  return byte / width_;
}

std::vector<int64_t> MegatronIndex::starts_within(int64_t begin, int64_t end) const {
  int64_t document = 0;
  for (int64_t past = documents(); document < past;) {
    const int64_t middle = document + (past - document) / 2;
    if (start_of(middle) < begin) {
      document = middle + 1;
    } else {
      past = middle;
    }
  }
  std::vector<int64_t> starts;
  for (; document < documents() && start_of(document) < end; ++document) {
    if (start_of(document) < begin) reject("it is damaged: document {} starts before an earlier one", document);
    starts.push_back(start_of(document));
  }
  return starts;
}

std::string MegatronIndex::write(std::span<const int64_t> sizes, int64_t width) {
  // A sequence's size has 32 bits, so a longer document takes several.
  constexpr int64_t longest = std::numeric_limits<int32_t>::max();
  std::string lengths;
  std::string pointers;
  std::string documents;
  int64_t position = 0;
  store<uint64_t>(documents, 0);
  for (const int64_t size : sizes) {
    const int64_t end = position + size;
    do {
      const int64_t length = std::min(end - position, longest);
      store(lengths, static_cast<int32_t>(length));
      store(pointers, position * width);
      position += length;
    } while (position < end);
    store<uint64_t>(documents, pointers.size() / 8);
  }
  std::string index(megatron_magic);
  store<uint64_t>(index, 1);
  store(index, width == 2 ? megatron_uint16 : megatron_int32);
  store<uint64_t>(index, pointers.size() / 8);
  store<uint64_t>(index, documents.size() / 8);
  index.reserve(index.size() + lengths.size() + pointers.size() + documents.size());
  return std::move(index) + lengths + pointers + documents;
}

}  // namespace quern::trainers
