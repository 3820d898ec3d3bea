// A libFuzzer target that reads its input as an llm.c shard, and as a Megatron index. tests/fixtures holds seeds.
#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <string_view>
#include <vector>

#include <quern/core/error.h>
#include <quern/trainers/data/token_index.h>

namespace {

using namespace quern::trainers;

void read_shard(std::string_view file) {
  const auto tokens = llmc_tokens(file);
  if (!tokens) return;
  std::vector<int32_t> all(tokens->size());
  tokens->read(0, all);
}

void read_index(std::string_view file, int64_t data_bytes) {
  const MegatronIndex index(file, data_bytes);
  const int64_t tokens = data_bytes / index.width();
  for (const int64_t begin : {tokens / 2, tokens - 1, int64_t{0}}) {
    const auto is_outside = [&](int64_t start) { return start < begin || start >= tokens; };
    if (std::ranges::any_of(index.starts_within(begin, tokens), is_outside)) std::abort();
  }
  if (index.start_of(index.documents()) > tokens) std::abort();
}

void allowing_refusal(const auto& read) {
  try {
    read();
  } catch (const quern::InputError&) {
    return;
  }
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::string_view file(reinterpret_cast<const char*>(data), size);
  allowing_refusal([&] { read_shard(file); });
  // A .bin file of 64 bytes, and one as large as any can be.
  for (const int64_t data_bytes : {int64_t{64}, INT64_MAX - 7}) allowing_refusal([&] { read_index(file, data_bytes); });
  return 0;
}
