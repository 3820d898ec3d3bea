// A libFuzzer target that reads its input as a checkpoint's index.json. tests/fixtures/checkpoint_v1 holds a seed.
#include <cstdint>
#include <cstdlib>
#include <string>

#include <quern/dist/checkpoint/index.h>

namespace {

using namespace quern::dist::checkpoint;

void read(std::string_view text) {
  try {
    // What is accepted must also pass between ranks.
    const SavedTensors tensors = parse_index(text).tensors;
    if (merge({encode(tensors)}).size() != tensors.size()) std::abort();
  } catch (const quern::InputError&) {
    return;
  }
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::string_view text(reinterpret_cast<const char*>(data), size);
  read(text);
  // No mutation would get past the checksum by itself.
  const std::string rest(text.substr(text.find('\n') + 1));
  read(seal_of(rest) + rest);
  return 0;
}
