#include <quern/trainers/data/text_file.h>
#include <quern/trainers/tokenizer/utf8.h>

namespace quern::trainers {

std::string_view without_byte_order_mark(std::string_view text) {
  return text.substr(text.starts_with(tokenizing::byte_order_mark) ? tokenizing::byte_order_mark.size() : 0);
}

TextFile::TextFile(const std::filesystem::path& path) : mapped_(path) {
  // A process may have only some 65,000 mappings, and a corpus more small files than that.
  constexpr size_t smallest_mapped = 1 << 20;
  const std::string_view raw = text();
  if (raw.size() >= smallest_mapped && !raw.contains("\r\n")) return;
  copy_ = tokenizing::replace_all(raw, "\r\n", "\n");
  mapped_.reset();
}

}  // namespace quern::trainers
