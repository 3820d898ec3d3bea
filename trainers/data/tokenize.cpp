#include <deque>
#include <future>
#include <map>
#include <memory>
#include <utility>

#include <quern/core/io/atomic_file.h>
#include <quern/core/process.h>
#include <quern/trainers/blaming.h>
#include <quern/trainers/data/encoder.h>
#include <quern/trainers/data/text_file.h>
#include <quern/trainers/data/token_index.h>
#include <quern/trainers/data/tokenize.h>
#include <quern/trainers/metrics/progress.h>

namespace quern::trainers {
namespace {

namespace fs = std::filesystem;

constexpr double most_unknown = 0.01;

class MegatronWriter {
 public:
  MegatronWriter(const fs::path& prefix, int64_t width)
      : index_path_(prefix.string() + ".idx"), data_(prefix.string() + ".bin"), width_(width) {}

  void write(const Encoded& piece) {
    if (width_ == 2) {
      const std::vector<uint16_t> narrow(piece.values.begin(), piece.values.end());
      data_.write(std::as_bytes(std::span(narrow)));
    } else {
      data_.write(std::as_bytes(std::span(piece.values)));
    }
    for (const int64_t end : piece.ends) {
      sizes_.push_back(values_ + end - document_begin_);
      document_begin_ = values_ + end;
    }
    values_ += std::ssize(piece.values);
  }

  /// How many values the unfinished document has so far.
  int64_t position() const { return values_ - document_begin_; }

  Tokenized commit() {
    AtomicFile index(index_path_);
    index.write(MegatronIndex::write(sizes_, width_));
    fs::remove(index_path_);  // an old index must never stand beside new tokens
    data_.commit();
    index.commit();
    return {std::ssize(sizes_), values_};
  }

 private:
  fs::path index_path_;
  AtomicFile data_;
  int64_t width_;
  std::vector<int64_t> sizes_;
  int64_t values_ = 0;
  int64_t document_begin_ = 0;
};

/// Pieces are encoded each on a thread of its own, a few ahead of the one that is written.
class Tokenizing {
 public:
  Tokenizing(const fs::path& prefix, int64_t width, int64_t total_bytes)
      : writer_(prefix, width), progress_(total_bytes, stderr) {}

  void add(const DataFile& file, const Encoder& encoder) {
    const auto text = std::make_shared<const TextFile>(file.path);
    for (const ByteRange piece : encoder.cut(text->text())) {
      if (running_.size() == most_running_) write_oldest();
      const auto encode = [&file, &encoder, text, piece] { return encoder.encode(file.path, text->text(), piece); };
      running_.push_back({&file, &encoder, piece.end, text->text().size(), std::async(std::launch::async, encode)});
    }
  }

  Tokenized finish() {
    while (!running_.empty()) write_oldest();
    return writer_.commit();
  }

 private:
  struct Piece {
    const DataFile* file;
    const Encoder* encoder;
    size_t end;
    size_t text_size;
    std::future<Encoded> encoded;
  };

  void write_oldest() {
    Piece piece = std::move(running_.front());
    running_.pop_front();
    const Encoded encoded = piece.encoded.get();
    const std::string& name = piece.file->path.native();
    if (piece.file->kind == FileKind::text) {
      blaming(name, [&] { piece.encoder->check_ids(encoded.values, "token", writer_.position()); });
    }
    writer_.write(encoded);
    unknown_.add(encoded.unknown);
    progress_.advance(finished_bytes_ + static_cast<int64_t>(piece.end));
    if (piece.end < piece.text_size) return;

    finished_bytes_ += piece.file->bytes;
    if (const double fraction = std::exchange(unknown_, {}).fraction(); fraction > most_unknown) {
      reject(
          "{:.3g}% of {} becomes the unknown token or none, and the limit is {}%; use a tokenizer that covers this "
          "text",
          100 * fraction, name, 100 * most_unknown);
    }
  }

  MegatronWriter writer_;
  Progress progress_;
  int64_t finished_bytes_ = 0;
  UnknownCount unknown_;
  size_t most_running_ = size_t{2} * usable_cores();
  std::deque<Piece> running_;
};

}  // namespace

Tokenized tokenize(std::span<const DataFile> files, const DataConfig& data, int64_t vocab_size,
                   const fs::path& prefix) {
  std::map<FileKind, Encoder> encoders;
  for (const DataFile& file : files) {
    blaming(file.path.native(), [&] { encoders.try_emplace(file.kind, file.kind, data, vocab_size); });
  }
  Tokenizing tokenizing(prefix, encoders.begin()->second.width(), total_bytes(files));
  for (const DataFile& file : files) tokenizing.add(file, encoders.at(file.kind));
  return tokenizing.finish();
}

}  // namespace quern::trainers
