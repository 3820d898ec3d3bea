#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <utility>

#include <nlohmann/json.hpp>

#include <quern/core/io/safetensors.h>

namespace quern::safetensors {
namespace {

using nlohmann::json;

static_assert(std::endian::native == std::endian::little, "the format's numbers are read as they lie");

constexpr uint64_t max_header_bytes = 100'000'000;  // the format's own limit

int64_t bits_of(const std::string& name, std::string_view dtype) {
  static constexpr auto widths = std::to_array<std::pair<std::string_view, int64_t>>({
      {"F4", 4},      {"F6_E2M3", 6}, {"F6_E3M2", 6},     {"BOOL", 8},        {"U8", 8},      {"I8", 8},
      {"F8_E4M3", 8}, {"F8_E5M2", 8}, {"F8_E4M3FNUZ", 8}, {"F8_E5M2FNUZ", 8}, {"F8_E8M0", 8}, {"U16", 16},
      {"I16", 16},    {"F16", 16},    {"BF16", 16},       {"U32", 32},        {"I32", 32},    {"F32", 32},
      {"U64", 64},    {"I64", 64},    {"F64", 64},        {"C64", 64},
  });
  for (const auto& [known, bits] : widths) {
    if (known == dtype) return bits;
  }
  reject("{} has the unknown dtype {:.40}", name, dtype);
}

std::vector<int64_t> read_counts(const std::string& name, const json& entry, const char* field) {
  const auto is_count = [](const json& value) { return value.is_number_unsigned() && value.get<int64_t>() >= 0; };
  const auto list = entry.find(field);
  if (list == entry.end() || !list->is_array() || !std::ranges::all_of(*list, is_count)) {
    reject("the {} of {} must be a list of whole numbers from 0 to 2^63", field, name);
  }
  return list->get<std::vector<int64_t>>();
}

StoredTensor read_entry(const std::string& name, const json& entry, std::span<const std::byte> data) {
  const auto dtype = entry.find("dtype");
  if (dtype == entry.end() || !dtype->is_string()) reject("{} has no dtype", name);
  StoredTensor tensor{.dtype = dtype->get<std::string>(), .shape = read_counts(name, entry, "shape")};

  const int64_t element_bits = bits_of(name, tensor.dtype);
  int64_t bits = element_bits;
  for (const int64_t size : tensor.shape) {
    if (__builtin_mul_overflow(bits, size, &bits)) reject("the size of {} overflows", name);
  }
  tensor.numel = bits / element_bits;

  const std::vector<int64_t> offsets = read_counts(name, entry, "data_offsets");
  if (offsets.size() != 2 || offsets[0] > offsets[1]) reject("the data_offsets of {} must be [begin, end]", name);
  if (offsets[1] > std::ssize(data)) {
    reject("{} ends at byte {}, but there are only {} bytes of data; is the file cut short?", name, offsets[1],
           data.size());
  }
  tensor.bytes = data.subspan(offsets[0], offsets[1] - offsets[0]);
  if (bits % 8 != 0 || bits / 8 != std::ssize(tensor.bytes)) {
    reject("{} has {} elements of {} in {} bytes", name, tensor.numel, tensor.dtype, tensor.bytes.size());
  }
  return tensor;
}

Metadata read_metadata(const json& entry) {
  if (entry.is_null()) return {};
  if (!entry.is_object() || !std::ranges::all_of(entry, &json::is_string)) reject("__metadata__ must hold only text");
  return entry.get<Metadata>();
}

/// Every byte of the data belongs to exactly one tensor.
void check_coverage(const std::map<std::string, StoredTensor>& tensors, std::span<const std::byte> data) {
  std::vector<std::tuple<int64_t, int64_t, std::string_view>> ranges;
  ranges.reserve(tensors.size());
  for (const auto& [name, tensor] : tensors) {
    ranges.emplace_back(tensor.bytes.data() - data.data(), std::ssize(tensor.bytes), name);
  }
  std::ranges::sort(ranges);
  int64_t covered = 0;
  for (const auto& [begin, size, name] : ranges) {
    if (begin < covered) reject("{} overlaps another tensor", name);
    if (begin > covered) reject("there is a gap before {}", name);
    covered += size;
  }
  if (covered != std::ssize(data)) reject("{} bytes follow the last tensor", std::ssize(data) - covered);
}

float from_bf16(uint32_t bits) { return std::bit_cast<float>(bits << 16U); }

float from_f16(uint32_t bits) {
  const uint32_t magnitude = (bits & 0x7fffU) << 13U;
  const bool finite = (bits & 0x7c00U) != 0x7c00U;
  // The product moves the exponent from one bias to the other, and normalises a subnormal.
  const float value =
      finite ? std::bit_cast<float>(magnitude) * 0x1p112F : std::bit_cast<float>(magnitude | 0x7f800000U);
  return (bits & 0x8000U) != 0 ? -value : value;
}

/// The format does not align its tensors, hence memcpy.
template <float (*widen)(uint32_t)>
void read_halves(const std::byte* from, std::span<float> out) {
  for (size_t i = 0; i < out.size(); ++i) {
    uint16_t bits = 0;
    std::memcpy(&bits, from + 2 * i, sizeof bits);
    out[i] = widen(bits);
  }
}

}  // namespace

bool StoredTensor::is_readable() const { return dtype == "F32" || dtype == "F16" || dtype == "BF16"; }

void StoredTensor::read(int64_t first, std::span<float> out) const {
  if (!is_readable()) reject("a tensor of {} cannot be read; only F32, F16 and BF16 can", dtype);
  require(first >= 0 && first <= numel - std::ssize(out), "cannot read {} elements from {} on in a tensor of {}",
          out.size(), first, numel);
  if (out.empty()) return;
  if (dtype == "F32") {
    std::memcpy(out.data(), bytes.data() + 4 * first, out.size_bytes());
  } else if (dtype == "F16") {
    read_halves<from_f16>(bytes.data() + 2 * first, out);
  } else {
    read_halves<from_bf16>(bytes.data() + 2 * first, out);
  }
}

std::vector<float> StoredTensor::values() const {
  std::vector<float> all(numel);
  read(0, all);
  return all;
}

Reader::Reader(const std::filesystem::path& path) : file_(std::make_shared<MappedFile>(path)) {
  try {
    read_header();
  } catch (const InputError& error) {
    reject("{} is not a valid safetensors file: {}", path.string(), error.what());
  }
}

void Reader::read_header() {
  const std::string_view text = file_->text();
  uint64_t length = 0;
  if (text.starts_with("version https://git-lfs"))
    reject("it is a Git LFS pointer; fetch the file with `git lfs pull`");
  if (text.size() < sizeof length) reject("it has only {} bytes", text.size());
  std::memcpy(&length, text.data(), sizeof length);
  if (length > std::min<uint64_t>(max_header_bytes, text.size() - sizeof length)) {
    reject("it claims a header of {} bytes, in a file of {}", length, text.size());
  }
  const std::string_view header_text = text.substr(sizeof length, length);
  const json header = json::parse(header_text, nullptr, /*allow_exceptions=*/false);
  if (!header_text.starts_with('{') || !header.is_object()) reject("its header is not a JSON object");

  const std::span data = file_->bytes().subspan(sizeof length + length);
  for (const auto& [name, entry] : header.get_ref<const json::object_t&>()) {
    if (name == "__metadata__") {
      metadata_ = read_metadata(entry);
    } else {
      tensors_.emplace(name, read_entry(name, entry, data)).first->second.file = file_;
    }
  }
  check_coverage(tensors_, data);
}

const StoredTensor& Reader::at(const std::string& name) const {
  const auto found = tensors_.find(name);
  if (found == tensors_.end()) reject("{} has no tensor {}", path().string(), name);
  return found->second;
}

}  // namespace quern::safetensors
