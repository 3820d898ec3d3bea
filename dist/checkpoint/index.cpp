#include <algorithm>
#include <cmath>
#include <limits>
#include <ranges>

#include <nlohmann/json.hpp>
#include <xxhash.h>

#include <quern/core/io/atomic_file.h>
#include <quern/core/io/mapped_file.h>
#include <quern/core/portable.h>
#include <quern/dist/checkpoint/index.h>

namespace quern::dist::checkpoint {

using nlohmann::json;

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Piece, file, begin, count, checksums)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(SavedTensor, shape, pieces)

namespace {

constexpr size_t max_index_bytes = size_t{1} << 30;
constexpr int64_t max_elements = int64_t{1} << 48;
constexpr int max_depth = 8;

template <class... Args>
void expect(bool holds, fmt::format_string<Args...> message, Args&&... args) {
  if (!holds) throw DamagedCheckpoint(fmt::format(message, std::forward<Args>(args)...));
}

void check_file_name(const std::string& name) {
  expect(is_file_name(name), "\"{:.80}\" is not the name of a file beside it", name);
}

void check_tensor(const std::string& name, const SavedTensor& tensor) {
  int64_t numel = 1;
  for (const int64_t size : tensor.shape) {
    expect(size > 0 && size <= max_elements / numel, "{:.200} has an impossible shape", name);
    numel *= size;
  }
  int64_t covered = 0;
  for (const auto& [file, begin, count, checksums] : tensor.pieces) {
    check_file_name(file);
    expect(begin == covered && count > 0 && count <= numel - covered, "the pieces of {:.200} do not fit together",
           name);
    expect(std::ssize(checksums) == ceil_div(count, block_elements), "{:.200} has the wrong number of checksums", name);
    covered += count;
  }
  expect(covered == numel, "the pieces of {:.200} hold {} of its {} elements", name, covered, numel);
}

int64_t read_counter(const json& object, const char* name) {
  const json& value = object.at(name);
  expect(value.is_number_unsigned() && value.get<uint64_t>() <= std::numeric_limits<int32_t>::max(),
         "{} is not a whole number from 0 to 2^31", name);
  return value;
}

Index from_object(const json& object) {
  if (const int64_t version = read_counter(object, "format"); version != format_version) {
    reject("it has format {}, and this version of Quern reads only format {}", version, format_version);
  }
  const json& optimizer = object.at("optimizer");
  Index index{.optimizer = {read_counter(object, "step"), read_counter(optimizer, "updates"),
                            read_counter(optimizer, "skips_in_a_row"), optimizer.at("lr")},
              .notes = object.at("notes"),
              .files = object.at("files")};
  if (object.contains("score")) index.score = object.at("score").get<double>();
  // Converting a fraction, or a number past 2^63, would not fail but give another number.
  const auto are_counts = [](const json& value, const auto& self) -> bool {
    if (!value.is_structured()) return !value.is_number_float();
    return std::ranges::all_of(value, [&](const json& inner) { return self(inner, self); });
  };
  expect(are_counts(object.at("tensors"), are_counts), "a tensor's size is not a whole number below 2^63");
  index.tensors = object.at("tensors");
  for (const auto& [name, sum] : index.files) check_file_name(name);
  for (const auto& [name, tensor] : index.tensors) check_tensor(name, tensor);
  return index;
}

std::string format_index(const Index& index) {
  const auto& [steps, updates, skips_in_a_row, lr] = index.optimizer;
  json head{{"format", format_version},
            {"step", steps},
            {"optimizer", {{"updates", updates}, {"skips_in_a_row", skips_in_a_row}, {"lr", lr}}},
            {"notes", index.notes},
            {"files", index.files}};
  if (index.score && std::isfinite(*index.score)) head["score"] = *index.score;
  // Indented but for the tensors, which take a line each.
  const std::string text = head.dump(1);
  std::string rest = text.substr(2, text.size() - 4) + ",\n \"tensors\": {";
  for (const char* comma = ""; const auto& [name, tensor] : index.tensors) {
    rest += fmt::format("{}\n  {}: {}", std::exchange(comma, ","), json(name).dump(), json(tensor).dump());
  }
  rest += "\n }\n}\n";
  return seal_of(rest) + rest;
}

}  // namespace

bool is_file_name(std::string_view name) {
  return !name.empty() && !name.starts_with('.') && name.find_first_of({"/\0", 2}) == std::string::npos;
}

std::string checksum(std::span<const std::byte> bytes) {
  return fmt::format("{:016x}", XXH3_64bits(bytes.data(), bytes.size()));
}

std::string checksum(std::string_view text) { return checksum(std::as_bytes(std::span(text))); }

std::string seal_of(std::string_view rest) { return fmt::format("{{\"checksum\": \"{}\",\n", checksum(rest)); }

Index parse_index(std::string_view text) {
  expect(text.size() <= max_index_bytes, "it has {} bytes, and an index has at most {}", text.size(), max_index_bytes);
  const size_t first_line = text.find('\n') + 1;
  expect(text.substr(0, first_line) == seal_of(text.substr(first_line)), "it does not match its checksum");
  int depth = 0;
  // The parser's own callback could count this, but takes quadratic time.
  for (bool quoted = false, escaped = false; const char c : text) {
    if (std::exchange(escaped, c == '\\' && !escaped)) continue;
    if (c == '"') quoted = !quoted;
    if (!quoted) depth += static_cast<int>(c == '[' || c == '{') - static_cast<int>(c == ']' || c == '}');
    expect(depth <= max_depth, "it is nested too deeply");
  }
  try {
    Index index = from_object(json::parse(text));
    index.identity = checksum(text);
    return index;
  } catch (const json::exception& error) {
    throw DamagedCheckpoint(fmt::format("it breaks the format: {:.300}", error.what()));
  }
}

Index read_index(const std::filesystem::path& folder) {
  const std::filesystem::path path = folder / index_name;
  std::optional<MappedFile> file;
  try {
    return parse_index(file.emplace(path).text());
  } catch (const DamagedCheckpoint& error) {
    throw DamagedCheckpoint(fmt::format("{}: {}", path.string(), error.what()));
  } catch (const InputError& error) {
    if (!file) throw DamagedCheckpoint(error.what());
    reject("{}: {}", path.string(), error.what());
  }
}

void write_index(const std::filesystem::path& folder, const Index& index) {
  write_file(folder / index_name, format_index(index));
}

std::string encode(const SavedTensors& tensors) { return json(tensors).dump(); }

SavedTensors merge(const std::vector<std::string>& encoded) {
  SavedTensors all;
  for (const std::string& text : encoded) {
    for (auto& [name, part] : json::parse(text).get<SavedTensors>()) {
      all[name].shape = part.shape;
      all[name].pieces.append_range(part.pieces | std::views::as_rvalue);
    }
  }
  for (auto& [name, tensor] : all) {
    std::ranges::sort(tensor.pieces, {}, &Piece::begin);
    check_tensor(name, tensor);
  }
  return all;
}

}  // namespace quern::dist::checkpoint
