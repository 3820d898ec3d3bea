#include <algorithm>
#include <utility>

#include <nlohmann/json.hpp>

#include <quern/core/io/safetensors.h>
#include <quern/core/portable.h>

namespace quern::safetensors {
namespace {

std::string make_header(const std::vector<Entry>& entries, const Metadata& metadata) {
  nlohmann::json header{{"__metadata__", metadata}};
  int64_t offset = 0;
  for (const auto& [name, shape, dtype] : entries) {
    require(is_floating(dtype), "safetensors: {} is {}, and only f32 and bf16 can be written", name, dtype);
    require(!header.contains(name), "safetensors: the name {} is taken", name);
    const int64_t end = offset + shape.numel() * size_of(dtype);
    header[name] = {{"dtype", dtype == DType::f32 ? "F32" : "BF16"},
                    {"shape", std::vector<int64_t>(shape.begin(), shape.end())},
                    {"data_offsets", {offset, end}}};
    offset = end;
  }
  std::string text = header.dump();
  text.resize(round_up(std::ssize(text), 8), ' ');  // aligns the data
  return text;
}

}  // namespace

Writer::Writer(const std::filesystem::path& path, std::vector<Entry> entries, const Metadata& metadata)
    : file_(path), entries_(std::move(entries)) {
  const std::string header = make_header(entries_, metadata);
  const uint64_t length = header.size();
  file_.write(std::as_bytes(std::span(&length, 1)));
  file_.write(header);
}

void Writer::write(std::span<const float> values) {
  require(next_ < entries_.size(), "safetensors: all {} tensors are already written", entries_.size());
  const Entry& entry = entries_[next_];
  require(std::ssize(values) == entry.shape.numel(), "safetensors: {} has the shape {}, but was given {} values",
          entry.name, entry.shape, values.size());
  if (entry.dtype == DType::f32) {
    file_.write(std::as_bytes(values));
  } else {
    constexpr size_t chunk = size_t{1} << 20U;
    for (size_t first = 0; first < values.size(); first += chunk) {
      const std::span part = values.subspan(first, std::min(chunk, values.size() - first));
      const std::vector<BFloat16> rounded(part.begin(), part.end());
      file_.write(std::as_bytes(std::span(rounded)));
    }
  }
  ++next_;
}

void Writer::commit() {
  require(next_ == entries_.size(), "safetensors: only {} of {} tensors were written", next_, entries_.size());
  file_.commit();
}

}  // namespace quern::safetensors
