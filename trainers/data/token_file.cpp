#include <utility>

#include <quern/core/io/mapped_file.h>
#include <quern/trainers/blaming.h>
#include <quern/trainers/data/text_file.h>
#include <quern/trainers/data/token_file.h>

namespace quern::trainers {

TokenFile TokenFile::open(const std::filesystem::path& path, std::optional<TokenType> bare_type) {
  TokenFile file{path};
  if (std::filesystem::exists(file.index_path())) return megatron(path);
  const auto mapped = std::make_shared<const MappedFile>(path);
  file.owner = mapped;
  if (const auto shard = blaming(path.native(), [&] { return llmc_tokens(mapped->text()); })) {
    file.tokens = *shard;
    return file;
  }
  if (!bare_type) {
    reject(
        "{} has no header and no .idx beside it to say how wide its tokens are; set data.token_dtype to uint16 or "
        "uint32",
        path.string());
  }
  file.tokens = {mapped->text(), bare_type == TokenType::uint16 ? 2 : 4};
  if (std::ssize(file.tokens.bytes) % file.tokens.width != 0) {
    reject("{} has {} bytes, which is no whole number of uint{} tokens; it is cut short, or data.token_dtype is wrong",
           path.string(), file.tokens.bytes.size(), 8 * file.tokens.width);
  }
  return file;
}

TokenFile TokenFile::megatron(const std::filesystem::path& path) {
  TokenFile file{path};
  // The index first: it is written last.
  const MappedFile index(file.index_path());
  const MappedFile data(path);
  file.owner = std::make_shared<std::pair<MappedFile, MappedFile>>(index, data);
  file.index = blaming(index.path().native(), [&] { return MegatronIndex(index.text(), std::ssize(data.text())); });
  file.tokens = {data.text(), file.index->width()};
  return file;
}

TokenFile TokenFile::bytes(const std::filesystem::path& path) {
  const auto text = std::make_shared<const TextFile>(path);
  return {.path = path, .tokens = {text->text(), 1}, .owner = text};
}

}  // namespace quern::trainers
