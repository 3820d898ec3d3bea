#include <algorithm>
#include <memory>
#include <set>

#include <glob.h>

#include <quern/core/io/mapped_file.h>
#include <quern/trainers/data/files.h>
#include <quern/trainers/data/foreign.h>
#include <quern/trainers/data/records.h>
#include <quern/trainers/data/text_file.h>

namespace quern::trainers {
namespace {

namespace fs = std::filesystem;

bool is_present(const fs::path& path) {
  std::error_code error;
  return fs::exists(path, error);
}

/// A file that exists is taken as it is, even if its name holds a `[` or a `*`.
std::vector<fs::path> match(const fs::path& pattern) {
  if (is_present(pattern)) return {pattern};
  if (const std::string prefixed = pattern.string() + ".idx"; is_present(prefixed)) return {prefixed};
  glob_t found{};
  const std::unique_ptr<glob_t, decltype(&globfree)> owner(&found, globfree);
  if (glob(pattern.c_str(), GLOB_BRACE, nullptr, &found) != 0) return {};
  return {found.gl_pathv, found.gl_pathv + found.gl_pathc};
}

/// A Megatron dataset may be named by its prefix, by either of its files or by both.
std::vector<fs::path> expand(const fs::path& pattern) {
  std::vector<fs::path> paths = match(pattern);
  std::set<fs::path> matched(paths.begin(), paths.end());
  for (fs::path& path : paths) {
    const fs::path tokens = fs::path(path).replace_extension(".bin");
    if (path.extension() == ".idx" && is_present(tokens)) path = matched.contains(tokens) ? "" : tokens;
  }
  std::erase(paths, "");
  return paths;
}

FileKind kind_by_name(const fs::path& path, const DataConfig& data) {
  const std::string extension = data.format == DataFormat::text ? "" : extension_of(path);
  if (extension == ".bin") return FileKind::tokens;
  return extension == ".jsonl" || extension == ".ndjson" ? FileKind::text_records : FileKind::text;
}

DataFile identify(const fs::path& path, const DataConfig& data) {
  if (fs::is_directory(path)) {
    reject("{} is a folder; name its files, as in {}", path.string(), (path / "*.txt").string());
  }
  const MappedFile mapped(path);
  const std::string_view content = mapped.text();
  DataFile file{path, kind_by_name(path, data), std::ssize(content)};
  refuse_foreign_content(path, content);
  if (without_byte_order_mark(content).empty()) reject("{} is empty", path.string());
  if (file.kind == FileKind::tokens) return file;

  refuse_wide_text(path, content);
  if (data.format != DataFormat::text) refuse_unless_plain_text(path, content);
  if (file.kind == FileKind::text_records) file.kind = kind_of_records(path, without_byte_order_mark(content), data);
  return file;
}

bool holds_text(const fs::path& path, const DataConfig& data) {
  const FileKind kind = kind_by_name(path, data);
  if (kind != FileKind::text_records) return kind == FileKind::text;
  try {
    return identify(path, data).kind != FileKind::labelled;
  } catch (const InputError&) {
    return true;  // `find_files` reports it, once the config has passed
  }
}

bool has_files(const DataConfig& data, bool of_text) {
  const auto matches = [&](const DataEntry& entry) {
    std::vector<fs::path> paths = expand(entry.path);
    if (paths.empty()) paths = {entry.path};
    return std::ranges::any_of(paths, [&](const fs::path& path) { return holds_text(path, data) == of_text; });
  };
  return std::ranges::any_of(data.train, matches) || std::ranges::any_of(data.validation, matches);
}

}  // namespace

std::vector<DataFile> find_files(const fs::path& pattern, const DataConfig& data) {
  const std::string& text = pattern.native();
  // glob(3) would take ** for *, and silently leave out the deeper files.
  if (text.contains("**")) reject("{}: ** is not supported; list one glob for each depth", text);
  std::vector<DataFile> files;
  for (const fs::path& path : expand(pattern)) files.push_back(identify(path, data));
  if (files.empty()) {
    reject("{} {}{}", text, text.find_first_of("*?[{") == std::string::npos ? "does not exist" : "matches no file",
           pattern.is_relative() ? " in the working folder, " + fs::current_path().string() : "");
  }
  return files;
}

int64_t total_bytes(std::span<const DataFile> files) {
  int64_t bytes = 0;
  for (const DataFile& file : files) bytes += file.bytes;
  return bytes;
}

bool has_text(const DataConfig& data) { return has_files(data, true); }
bool has_tokens(const DataConfig& data) { return has_files(data, false); }

}  // namespace quern::trainers
