// A libFuzzer target that reads its input as a safetensors file. The models in tests/fixtures are seeds.
#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <string>
#include <vector>

#include <sys/mman.h>
#include <unistd.h>

#include <quern/core/io/safetensors.h>

namespace {

void read(std::string_view file) {
  static const int descriptor = memfd_create("input", 0);
  if (ftruncate(descriptor, std::ssize(file)) != 0) std::abort();
  if (pwrite(descriptor, file.data(), file.size(), 0) != std::ssize(file)) std::abort();
  try {
    const quern::safetensors::Reader reader(fmt::format("/proc/self/fd/{}", descriptor));
    for (const auto& [name, tensor] : reader.tensors()) {
      // ASan does not watch mapped files, so the bytes are compared with the input and read from a copy on the heap.
      const std::vector bytes(tensor.bytes.begin(), tensor.bytes.end());
      if (!bytes.empty() && memmem(file.data(), file.size(), bytes.data(), bytes.size()) == nullptr) std::abort();
      quern::safetensors::StoredTensor copy = tensor;
      copy.bytes = bytes;
      if (copy.is_readable()) copy.values();
    }
  } catch (const quern::InputError&) {
    return;
  }
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  std::string file(reinterpret_cast<const char*>(data), size);
  read(file);
  // Few mutations that resize the header would also correct its length.
  const size_t end = file.find("}}", sizeof(uint64_t));
  if (end == std::string::npos) return 0;
  const uint64_t length = std::min(file.find_first_not_of(' ', end + 2), size) - sizeof length;
  read(file.replace(0, sizeof length, reinterpret_cast<const char*>(&length), sizeof length));
  return 0;
}
