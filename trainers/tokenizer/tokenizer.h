// Text to token ids and back, with the ids that Hugging Face's `tokenizers` library gives.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace quern::trainers {

namespace tokenizing {
struct Pipeline;
}

struct ByteRange {
  size_t begin = 0;
  size_t end = 0;

  bool operator==(const ByteRange&) const = default;
};

/// Encoding: whether `prefix` and `suffix` are put around the text. A special token that is spelt out in the text
/// becomes its id either way. Decoding: whether special tokens are spelt out.
enum class Specials : uint8_t { without, with };

/// Each file's content, by name.
using TokenizerFiles = std::map<std::string, std::string>;

/// Copies are cheap, and any number of threads may use one at once.
class Tokenizer {
 public:
  /// One token for each byte, 256 in all. The zero byte serves as EOS. The text need not be UTF-8.
  static Tokenizer bytes();
  /// Takes a tokenizer.json, under any name, or its folder. Also reads those of tokenizer_config.json,
  /// special_tokens_map.json, chat_template.jinja and config.json that lie beside it.
  static Tokenizer open(const std::filesystem::path& path);
  /// Like `open`, on a folder that is held in memory. `folder` is for messages.
  static Tokenizer parse(const TokenizerFiles& files, const std::filesystem::path& folder = {});

  /// Appends to `ids`. Invalid UTF-8 is an InputError that gives its byte offset; the caller adds file and line.
  void encode(std::string_view text, Specials specials, std::vector<int32_t>& ids) const;
  /// Also appends the offset in `text` at which each token starts. Offsets never fall, so a token reaches to the
  /// start of the next. Those of `prefix` are 0, and those of `suffix` are the size of the text.
  void encode(std::string_view text, Specials specials, std::vector<int32_t>& ids, std::vector<size_t>& offsets) const;

  /// Covers `text` with pieces of about `piece_bytes`, reading little of it. A piece is longer where no cut is safe.
  std::vector<ByteRange> cut(std::string_view text, size_t piece_bytes = size_t{1} << 20) const;
  /// Appends the ids of one piece that `cut` gave for `text`. End to end, the pieces' ids are those of
  /// `encode(text, Specials::without)`. Offsets in errors count from the start of `text`.
  void encode_piece(std::string_view text, ByteRange piece, std::vector<int32_t>& ids) const;

  /// How many bytes of a valid text encoding leaves out, as it does where the vocabulary has no unknown token.
  int64_t lost_bytes(std::string_view text) const;

  /// Ids that have no token are skipped, and bytes that are not UTF-8 become U+FFFD.
  std::string decode(std::span<const int32_t> ids, Specials specials = Specials::with) const;

  /// One more than the largest id, added tokens included.
  int64_t vocab_size() const;
  std::optional<int32_t> bos() const;
  std::optional<int32_t> eos() const;
  std::optional<int32_t> unknown() const;
  /// What `Specials::with` puts before and after the text. A tokenizer can have a BOS and not add it.
  std::span<const int32_t> prefix() const;
  std::span<const int32_t> suffix() const;

  /// The token as tokenizer.json spells it, or nothing for an id that has none.
  std::string_view spelling(int32_t id) const;
  /// The id of the added token, such as "<|im_end|>", that is spelt so.
  std::optional<int32_t> added_token(std::string_view spelling) const;
  /// The model's own Jinja template, or nothing.
  const std::string& chat_template() const;

  /// "bytes", or the path of the tokenizer.json.
  const std::string& name() const;
  bool is_bytes() const;
  /// Differs between tokenizers that may give different ids. `files` preserves it, and it ignores the chat template.
  uint64_t fingerprint() const;
  /// What a checkpoint or an export must hold for `open` and transformers' AutoTokenizer to give the same ids.
  /// A `chat_template` that is given replaces the model's own.
  TokenizerFiles files(std::string_view chat_template = {}) const;

 private:
  friend class StreamDecoder;
  explicit Tokenizer(std::shared_ptr<const tokenizing::Pipeline> pipeline);

  std::shared_ptr<const tokenizing::Pipeline> pipeline_;
};

/// Decodes token by token, to the same text as `Tokenizer::decode`. Some tokenizers drop the space that starts a
/// text, so to continue a prompt, push its tokens first.
class StreamDecoder {
 public:
  explicit StreamDecoder(Tokenizer tokenizer, Specials specials = Specials::with);

  /// The characters that this token completes.
  std::string push(int32_t id);
  /// U+FFFD if the last character was left incomplete.
  std::string finish();

 private:
  Tokenizer tokenizer_;
  Specials specials_;
  std::string pending_;
  bool started_ = false;
  int64_t spaces_to_strip_;
};

}  // namespace quern::trainers
