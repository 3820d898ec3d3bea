#include <algorithm>
#include <array>
#include <cctype>
#include <memory>

#include <glob.h>

#include <quern/trainers/data/files.h>

namespace quern::trainers {
namespace {

namespace fs = std::filesystem;
using namespace std::string_view_literals;

struct ForeignFormat {
  std::string_view mark;  ///< the first bytes, or an extension
  std::string_view name;
  std::string_view advice;
};

constexpr std::string_view unpack = "unpack it first";
constexpr std::string_view convert = "convert it to plain text, or to bare tokens in a .bin file";
constexpr std::string_view force_text =
    "convert it to plain text, or set data.format: text to train on it as it stands";
constexpr std::string_view strip_header = "cut off its header with `tail -c +1025` to get bare tokens";

/// Refused under any name and any data.format. Each is long enough that no text or token file starts so by chance.
constexpr auto signatures = std::to_array<ForeignFormat>({
    {"\x1f\x8b\x08", "compressed with gzip", unpack},
    {"\x28\xb5\x2f\xfd", "compressed with zstd", unpack},
    {"\xfd\x37zXZ", "compressed with xz", unpack},
    {"\x04\x22\x4d\x18", "compressed with lz4", unpack},
    {"BZh91AY", "compressed with bzip2", unpack},
    {"PK\x03\x04", "a zip archive (as torch.save and Word also write)", convert},
    {"PAR1\x15", "a Parquet file", convert},
    {"ARROW1\0"sv, "an Arrow file", convert},
    {"%PDF-", "a PDF file", convert},
    {"\x93NUMPY", "a NumPy array", "write bare tokens to a .bin file with the array's tofile()"},
    {"MMIDIDX\0"sv, "the index of a Megatron dataset", convert},
    {"\x88\xd8\x34\x01", "an llm.c shard", strip_header},  // 20240520, for 16-bit tokens
    {"\xa1\xd9\x34\x01", "an llm.c shard", strip_header},  // 20240801, for 32-bit tokens
    {"version https://git-lfs", "a Git LFS pointer", "fetch the real file with `git lfs pull`"},
});

/// Refused unless data.format is text.
constexpr auto extensions = std::to_array<ForeignFormat>({
    {".jsonl", "a JSON Lines file", force_text},
    {".ndjson", "a JSON Lines file", force_text},
    {".json", "a JSON file", force_text},
    {".csv", "a CSV file", force_text},
    {".tsv", "a TSV file", force_text},
    {".parquet", "a Parquet file", convert},
    {".arrow", "an Arrow file", convert},
    {".gz", "compressed with gzip", unpack},
    {".zst", "compressed with zstd", unpack},
    {".xz", "compressed with xz", unpack},
    {".bz2", "compressed with bzip2", unpack},
});

std::string extension_of(const fs::path& path) {
  std::string extension = path.extension();
  for (char& c : extension) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return extension;
}

bool is_present(const fs::path& path) {
  std::error_code error;
  return fs::exists(path, error);
}

/// A file that exists is taken as it is, even if its name holds a `[` or a `*`.
std::vector<fs::path> expand(const fs::path& pattern) {
  if (is_present(pattern)) return {pattern};
  glob_t found{};
  const std::unique_ptr<glob_t, decltype(&globfree)> owner(&found, globfree);
  if (glob(pattern.c_str(), GLOB_BRACE, nullptr, &found) != 0) return {};
  return {found.gl_pathv, found.gl_pathv + found.gl_pathc};
}

[[noreturn]] void refuse(const fs::path& path, std::string_view name, std::string_view advice) {
  reject("{} is {}, which Quern does not read; {}", path.string(), name, advice);
}

}  // namespace

FileKind kind_of(const fs::path& path, DataFormat format) {
  return format == DataFormat::automatic && extension_of(path) == ".bin" ? FileKind::tokens : FileKind::text;
}

bool has_files(const DataConfig& data, FileKind kind) {
  const auto is_of_kind = [&](const fs::path& path) { return kind_of(path, data.format) == kind; };
  const auto matches = [&](const fs::path& pattern) {
    const auto paths = expand(pattern);
    return paths.empty() ? is_of_kind(pattern) : std::ranges::any_of(paths, is_of_kind);
  };
  return std::ranges::any_of(data.train, matches) || std::ranges::any_of(data.validation, matches);
}

std::vector<fs::path> find_files(const std::vector<fs::path>& patterns) {
  std::vector<fs::path> files;
  for (const fs::path& pattern : patterns) {
    const std::string& text = pattern.native();
    // glob(3) would take ** for *, and silently leave out the deeper files.
    if (text.find("**") != std::string::npos) reject("{}: ** is not supported; list one glob for each depth", text);
    const auto paths = expand(pattern);
    if (paths.empty()) {
      reject("{} {}{}", text, text.find_first_of("*?[{") == std::string::npos ? "does not exist" : "matches no file",
             pattern.is_relative() ? " in the working folder, " + fs::current_path().string() : "");
    }
    for (const fs::path& path : paths) {
      if (fs::is_directory(path))
        reject("{} is a folder; name its files, as in {}", path.string(), (path / "*.txt").string());
      files.push_back(path);
    }
  }
  return files;
}

void check_format(const fs::path& path, std::string_view content, DataFormat format) {
  for (const auto& [mark, name, advice] : signatures) {
    if (content.starts_with(mark)) refuse(path, name, advice);
  }
  if (kind_of(path, format) == FileKind::tokens) {
    if (is_present(fs::path(path).replace_extension(".idx"))) {
      refuse(path, "a Megatron indexed dataset", "to read it as bare tokens, move it away from its .idx file");
    }
    return;
  }
  if (content.starts_with("\xff\xfe") || content.starts_with("\xfe\xff"))
    refuse(path, "UTF-16 text", "save it as UTF-8");
  if (format == DataFormat::text) return;
  for (const auto& [mark, name, advice] : extensions) {
    if (extension_of(path) == mark) refuse(path, name, advice);
  }
  if (const size_t zero = content.substr(0, 1 << 16).find('\0'); zero != std::string_view::npos) {
    refuse(path, fmt::format("a binary file (byte {} is zero)", zero),
           "give bare tokens a name that ends in .bin, save text as UTF-8, or set data.format: text");
  }
}

}  // namespace quern::trainers
