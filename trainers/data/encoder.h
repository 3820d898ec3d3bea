// How text and records become tokens and labels.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include <quern/trainers/data/files.h>
#include <quern/trainers/data/records.h>

namespace quern::trainers {

/// How much of a text became the unknown token. One such token can stand for a whole run of characters.
struct UnknownCount {
  int64_t tokens = 0;
  int64_t unknown_tokens = 0;
  int64_t bytes = 0;
  int64_t unknown_bytes = 0;

  void add(const UnknownCount& other);
  double fraction() const;
};

/// What a piece of a file comes to. A record that is packed gives its ids, and then as many labels.
struct Encoded {
  std::vector<int32_t> values;
  std::vector<int64_t> ends;  ///< of the documents that end in this piece, in `values`
  UnknownCount unknown;
};

/// Encodes the files of one kind. Any number of threads may use it at once.
class Encoder {
 public:
  /// `data` must outlive it. An id of `vocab_size` or more is refused.
  Encoder(FileKind kind, const DataConfig& data, int64_t vocab_size);

  /// Covers a file's text with pieces that can be encoded apart.
  std::vector<ByteRange> cut(std::string_view text) const;
  /// A fault is an InputError with file and line.
  Encoded encode(const std::filesystem::path& path, std::string_view text, ByteRange piece) const;

  /// Refuses an id past the vocabulary. `first` is the position of `ids` in their record or file.
  void check_ids(std::span<const int32_t> ids, std::string_view what, int64_t first = 0) const;

  /// The bytes that a value needs.
  int64_t width() const;
  /// All but the text itself that decides what `encode` gives or refuses.
  std::string settings() const;

 private:
  void add_record(Record record, Encoded& out) const;
  void count_unknown(std::string_view text, std::span<const int32_t> ids, UnknownCount& count) const;

  FileKind kind_;
  const DataConfig& data_;
  int64_t vocab_size_;
  std::optional<ChatTemplate> chat_;
};

}  // namespace quern::trainers
