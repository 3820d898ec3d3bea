#include <utility>

#include <quern/trainers/tokenizer/pipeline.h>
#include <quern/trainers/tokenizer/tokenizer.h>
#include <quern/trainers/tokenizer/utf8.h>

namespace quern::trainers {
namespace {

using namespace tokenizing;

std::shared_ptr<Pipeline> build(const TokenizerFiles& files, const std::filesystem::path& path) {
  const auto pipeline = std::make_shared<Pipeline>(Sources(files, path), path.string());
  static const uint64_t of_bytes = Pipeline(Sources(Sources::of_bytes(), "bytes"), "bytes").fingerprint;
  pipeline->is_bytes = pipeline->fingerprint == of_bytes;
  return pipeline;
}

void encode_text(const Pipeline& pipeline, std::string_view text, Specials specials, std::vector<int32_t>& ids,
                 std::vector<size_t>* offsets) {
  const auto add = [&](const std::vector<int32_t>& special_ids, size_t offset) {
    if (specials == Specials::without) return;
    ids.append_range(special_ids);
    if (offsets) offsets->insert(offsets->end(), special_ids.size(), offset);
  };
  add(pipeline.prefix, 0);
  pipeline.encode({text}, ids, offsets);
  add(pipeline.suffix, text.size());
}

std::optional<int32_t> special_id(const Pipeline& pipeline, const std::string& key) {
  const auto found = pipeline.special_ids.find(key);
  return found == pipeline.special_ids.end() ? std::nullopt : std::optional(found->second);
}

}  // namespace

Tokenizer::Tokenizer(std::shared_ptr<const Pipeline> pipeline) : pipeline_(std::move(pipeline)) {}

Tokenizer Tokenizer::bytes() {
  static const Tokenizer tokenizer(build(Sources::of_bytes(), "bytes"));
  return tokenizer;
}

Tokenizer Tokenizer::open(const std::filesystem::path& path) {
  std::error_code ignored;
  const std::filesystem::path file = std::filesystem::is_directory(path, ignored) ? path / "tokenizer.json" : path;
  return Tokenizer(build(Sources::read(file), file));
}

Tokenizer Tokenizer::parse(const TokenizerFiles& files, const std::filesystem::path& folder) {
  return Tokenizer(build(files, folder / "tokenizer.json"));
}

void Tokenizer::encode(std::string_view text, Specials specials, std::vector<int32_t>& ids) const {
  encode_text(*pipeline_, text, specials, ids, nullptr);
}

void Tokenizer::encode(std::string_view text, Specials specials, std::vector<int32_t>& ids,
                       std::vector<size_t>& offsets) const {
  encode_text(*pipeline_, text, specials, ids, &offsets);
}

void Tokenizer::encode_piece(std::string_view text, ByteRange piece, std::vector<int32_t>& ids) const {
  pipeline_->encode(Piece::of(text, piece), ids, nullptr);
}

int64_t Tokenizer::lost_bytes(std::string_view text) const {
  const auto& model = pipeline_->model;
  if (is_bytes() || model.lost_bytes(text) == 0) return 0;  // which spares nearly every text a second pass
  int64_t lost = 0;
  pipeline_->split(
      {text}, [](int32_t /*id*/, size_t /*offset*/) {}, [&](const auto& word) { lost += model.lost_bytes(word.text); });
  return lost;
}

std::string Tokenizer::decode(std::span<const int32_t> ids, Specials specials) const {
  StreamDecoder stream(*this, specials);
  std::string text;
  for (const int32_t id : ids) text += stream.push(id);
  return text + stream.finish();
}

int64_t Tokenizer::vocab_size() const { return pipeline_->vocab_size; }
std::optional<int32_t> Tokenizer::bos() const { return special_id(*pipeline_, "bos_token"); }
std::optional<int32_t> Tokenizer::eos() const { return special_id(*pipeline_, "eos_token"); }
std::optional<int32_t> Tokenizer::unknown() const { return pipeline_->model.unknown(); }
std::span<const int32_t> Tokenizer::prefix() const { return pipeline_->prefix; }
std::span<const int32_t> Tokenizer::suffix() const { return pipeline_->suffix; }

std::string_view Tokenizer::spelling(int32_t id) const {
  if (const AddedToken* added = pipeline_->added_token(id)) return added->content;
  const std::vector<std::string>& spellings = pipeline_->vocabulary.spellings;
  return id >= 0 && id < std::ssize(spellings) ? spellings[id] : std::string_view();
}

std::optional<int32_t> Tokenizer::added_token(std::string_view spelling) const {
  return find_id(pipeline_->added_ids, spelling);
}

const std::string& Tokenizer::chat_template() const { return pipeline_->chat_template; }
const std::string& Tokenizer::name() const { return pipeline_->name; }
bool Tokenizer::is_bytes() const { return pipeline_->is_bytes; }
uint64_t Tokenizer::fingerprint() const { return pipeline_->fingerprint; }

TokenizerFiles Tokenizer::files(std::string_view chat_template) const {
  TokenizerFiles files = pipeline_->files;
  if (!chat_template.empty()) Sources::set_chat_template(files, chat_template);
  return files;
}

StreamDecoder::StreamDecoder(Tokenizer tokenizer, Specials specials)
    : tokenizer_(std::move(tokenizer)),
      specials_(specials),
      spaces_to_strip_(tokenizer_.pipeline_->decoder.leading_spaces()) {}

std::string StreamDecoder::push(int32_t id) {
  const Pipeline& pipeline = *tokenizer_.pipeline_;
  const AddedToken* added = pipeline.added_token(id);
  const std::string_view spelling = added ? added->in_text : tokenizer_.spelling(id);
  if (spelling.empty() || (added && added->special && specials_ == Specials::without)) return {};
  pending_ += pipeline.decoder.bytes_of(spelling, added != nullptr, !std::exchange(started_, true));

  std::string_view rest = pending_;
  for (; spaces_to_strip_ > 0 && rest.starts_with(' '); --spaces_to_strip_) rest.remove_prefix(1);
  if (!rest.empty()) spaces_to_strip_ = 0;
  std::string text;
  while (true) {
    const size_t valid = valid_prefix(rest);
    text += rest.substr(0, valid);
    rest.remove_prefix(valid);
    const size_t partial = partial_character(rest);
    if (partial == rest.size()) break;
    text += replacement_character;
    rest.remove_prefix(std::max<size_t>(partial, 1));
  }
  pending_.erase(0, pending_.size() - rest.size());
  return text;
}

std::string StreamDecoder::finish() {
  return std::exchange(pending_, {}).empty() ? "" : std::string(replacement_character);
}

}  // namespace quern::trainers
