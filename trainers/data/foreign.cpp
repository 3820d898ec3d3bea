#include <array>
#include <cctype>

#include <quern/core/error.h>
#include <quern/trainers/data/foreign.h>

namespace quern::trainers {
namespace {

namespace fs = std::filesystem;
using namespace std::string_view_literals;

struct Format {
  std::string_view name;
  std::string_view advice;  ///< {0} stands for the file
};

constexpr Format gzip{"compressed with gzip", "unpack it with `gunzip -k {0}`"};
constexpr Format zstd{"compressed with zstd", "unpack it with `unzstd {0}`"};
constexpr Format xz{"compressed with xz", "unpack it with `unxz -k {0}`"};
constexpr Format bzip2{"compressed with bzip2", "unpack it with `bunzip2 -k {0}`"};
constexpr Format parquet{"a Parquet file",
                         R"(convert it to .jsonl with `duckdb -c "COPY (FROM '{0}') TO 'out.jsonl'"`)"};
constexpr Format arrow{"an Arrow file",
                       "convert it to .jsonl in Python with datasets.Dataset.from_file('{0}').to_json('out.jsonl')"};
constexpr std::string_view convert = "convert it to plain text, to .jsonl, or to bare tokens in a .bin file";
constexpr std::string_view convert_table =
    R"(convert it to .jsonl with `duckdb -c "COPY (FROM '{0}') TO 'out.jsonl'"`, )"
    "or set data.format: text to train on every file as it stands";

struct Mark {
  std::string_view text;
  Format format;
};

/// Each is long enough that no text or token file starts so by chance.
constexpr auto signatures = std::to_array<Mark>({
    {"\x1f\x8b\x08", gzip},
    {"\x28\xb5\x2f\xfd", zstd},
    {"\xfd\x37zXZ", xz},
    {"\x04\x22\x4d\x18", {"compressed with lz4", "unpack it with `unlz4 {0}`"}},
    {"BZh91AY", bzip2},
    {"PK\x03\x04", {"a zip archive (as torch.save and Word also write)", convert}},
    {"PAR1\x15", parquet},
    {"ARROW1\0"sv, arrow},
    {"%PDF-", {"a PDF file", convert}},
    {"\x93NUMPY", {"a NumPy array", "write bare tokens to a .bin file with the array's tofile()"}},
    {"MMIDIDX\0"sv, {"the index of a Megatron dataset", "it needs the .bin file of the same name beside it"}},
    {"version https://git-lfs", {"a Git LFS pointer", "fetch the real file with `git lfs pull`"}},
});

constexpr auto extensions = std::to_array<Mark>({
    {".json",
     {"a JSON file",
      "if it has one record a line, name it .jsonl; if it is one list, convert it with `jq -c '.[]' {0} > out.jsonl`; "
      "or set data.format: text to train on every file as it stands"}},
    {".csv", {"a CSV file", convert_table}},
    {".tsv", {"a TSV file", convert_table}},
    {".parquet", parquet},
    {".arrow", arrow},
    {".gz", gzip},
    {".zst", zstd},
    {".xz", xz},
    {".bz2", bzip2},
});

[[noreturn]] void refuse(const fs::path& path, const Format& format) {
  reject("{} is {}, which Quern does not read; {}", path.string(), format.name,
         fmt::format(fmt::runtime(format.advice), path.string()));
}

}  // namespace

std::string extension_of(const fs::path& path) {
  std::string extension = path.extension();
  for (char& c : extension) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return extension;
}

void refuse_foreign_content(const fs::path& path, std::string_view content) {
  for (const auto& [signature, format] : signatures) {
    if (content.starts_with(signature)) refuse(path, format);
  }
}

void refuse_wide_text(const fs::path& path, std::string_view content) {
  if (content.starts_with("\xff\xfe") || content.starts_with("\xfe\xff")) {
    refuse(path, {"UTF-16 text", "save it as UTF-8"});
  }
}

void refuse_unless_plain_text(const fs::path& path, std::string_view content) {
  for (const auto& [extension, format] : extensions) {
    if (extension_of(path) == extension) refuse(path, format);
  }
  if (const size_t zero = content.substr(0, 1 << 16).find('\0'); zero != std::string_view::npos) {
    refuse(path, {fmt::format("a binary file (byte {} is zero)", zero),
                  "give tokens a name that ends in .bin, save text as UTF-8, or set data.format: text"});
  }
}

}  // namespace quern::trainers
