// A libFuzzer target that reads its input as tokenizer.json. tests/fixtures/tokenizers holds seeds.
#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <string>
#include <vector>

#include <quern/core/error.h>
#include <quern/trainers/tokenizer/tokenizer.h>

namespace {

using namespace quern::trainers;

void exercise(const Tokenizer& tokenizer) {
  const std::string text = "<s> It's 1234  caf\u00E9 e\u0301\r\n\n\u77F3\u81FC \U0001F33E\u2581a b aaaa ab</s> word.";
  std::vector<int32_t> ids;
  std::vector<size_t> offsets;
  tokenizer.encode(text, Specials::with, ids, offsets);
  const auto is_known = [&](int32_t id) { return id >= 0 && id < tokenizer.vocab_size(); };
  if (ids.size() != offsets.size() || !std::ranges::is_sorted(offsets) || !std::ranges::all_of(ids, is_known)) {
    std::abort();
  }

  std::vector<int32_t> whole;
  std::vector<int32_t> joined;
  tokenizer.encode(text, Specials::without, whole);
  for (const ByteRange piece : tokenizer.cut(text, 24)) tokenizer.encode_piece(text, piece, joined);
  if (joined != whole) std::abort();

  for (int32_t id = -1; id < 300; ++id) ids.push_back(id);
  tokenizer.decode(ids);
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  try {
    exercise(Tokenizer::parse({{"tokenizer.json", std::string(reinterpret_cast<const char*>(data), size)}}));
  } catch (const quern::InputError&) {
    return 0;
  }
  return 0;
}
