#include <algorithm>
#include <utility>

#include <xxhash.h>

#include <quern/core/error.h>
#include <quern/trainers/tokenizer/pipeline.h>

namespace quern::trainers::tokenizing {
namespace {

/// Old files leave out the model's type, which then shows in its keys.
Node bpe_model(const Sources& sources) {
  const Node model = sources.tokenizer()["model"];
  if (model.is_null()) model.refuse("this must be a tokenizer.json, as the tokenizers library writes it");
  if (model["type"].text(model["merges"].is_null() ? "" : "BPE") != "BPE") {
    model["type"].refuse("Quern has only BPE, not Unigram, WordPiece or WordLevel");
  }
  return model;
}

/// For a tokenizer.json that comes alone: its one special token that is spelt like an EOS.
std::optional<int32_t> evident_eos(const Pipeline& pipeline) {
  std::vector<int32_t> found;
  for (const char* spelling :
       {"<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "<\uFF5Cend\u2581of\u2581sentence\uFF5C>"}) {
    const std::optional<int32_t> id = find_id(pipeline.added_ids, spelling);
    if (id && pipeline.added_token(*id)->special) found.push_back(*id);
  }
  return found.size() == 1 ? std::optional(found[0]) : std::nullopt;
}

}  // namespace

Pipeline::Pipeline(const Sources& sources, std::string source_name)
    : name(std::move(source_name)),
      vocabulary(bpe_model(sources)["vocab"]),
      normalizer(read_normalizer(sources.tokenizer()["normalizer"])),
      pre_tokenizer(read_pre_tokenizer(sources.tokenizer()["pre_tokenizer"])),
      model(bpe_model(sources), vocabulary, pre_tokenizer.byte_level),
      decoder(sources.tokenizer()["decoder"]),
      vocab_size(std::ssize(vocabulary.spellings)),
      chat_template(sources.chat_template()) {
  if (!pre_tokenizer.byte_level) {
    pre_tokenizer.steps.emplace_back([this](const Piece& word, const Chain& next) { model.split(word, next); });
  }

  sources.tokenizer()["added_tokens"].for_each_item(
      [&](const Node& token) { read_added_token(token, std::to_string(token["id"].integer())); });
  std::map<std::pair<size_t, std::string>, Node> by_number;
  sources.tokenizer_config()["added_tokens_decoder"].for_each_member(
      [&](const std::string& id, const Node& token) { by_number.emplace(std::pair(id.size(), id), token); });
  for (const auto& [id, token] : by_number) read_added_token(token, id.second);

  read_post_processor(sources.tokenizer()["post_processor"]);
  for (const char* key : {"bos_token", "eos_token", "unk_token", "pad_token"}) read_special_token(sources, key);
  for (const char* key : {"additional_special_tokens", "extra_special_tokens"}) {
    const Node list = sources.special_token(key);
    if (list.is_list()) list.for_each_item([&](const Node& token) { make_special(token); });
  }
  if (const auto eos = evident_eos(*this)) special_ids.emplace("eos_token", *eos);
  if (prefix.size() == 1 && added_token(prefix[0])) special_ids.emplace("bos_token", prefix[0]);
  prepare_finders();

  std::map<std::string, std::string> spellings;
  for (const auto& [key, id] : special_ids) spellings[key] = added_tokens.at(id).content;
  files = sources.normal_form(spellings);
  fingerprint = digest();
}

// The library numbers added tokens by itself, so a file that states other ids would mean two things.
void Pipeline::read_added_token(const Node& node, std::string_view stated_id) {
  AddedToken token{.content = node["content"].text(), .special = node["special"].flag(false)};
  token.normalized = node["normalized"].flag(!token.special);
  token.single_word = node["single_word"].flag(false);
  token.lstrip = node["lstrip"].flag(false);
  token.rstrip = node["rstrip"].flag(false);
  if (token.content.empty() || token.content.size() > max_added_token_bytes) {
    node["content"].refuse(fmt::format("it must have from 1 to {} bytes", max_added_token_bytes));
  }
  token.id = find_id(added_ids, token.content).value_or(vocabulary.find(token.content).value_or(vocab_size));
  if (std::to_string(token.id) != stated_id) {
    node["content"].refuse(
        fmt::format("its id must be {}, not {}: an added token has its id in model.vocab, or else the next one",
                    token.id, stated_id));
  }
  vocab_size = std::max<int64_t>(vocab_size, token.id + 1);
  added_ids[token.content] = token.id;
  added_tokens[token.id] = token;
}

void Pipeline::read_special_token(const Sources& sources, const std::string& key) {
  const Node node = sources.special_token(key);
  if (node.is_null()) {
    const Node id = sources.model_config()[key + "_id"];
    if (id.is_integer() && added_token(id.integer())) special_ids[key] = id.integer();
  } else if (const std::optional<int32_t> id = make_special(node)) {
    special_ids[key] = *id;
  }
}

// As in transformers, a token that the config names is found in the text as a whole.
std::optional<int32_t> Pipeline::make_special(const Node& node) {
  const std::string& spelling = node.is_text() ? node.text() : node["content"].text();
  if (spelling.empty()) return std::nullopt;
  if (!added_ids.contains(spelling)) {
    const std::optional<int32_t> id = vocabulary.find(spelling);
    if (!id) node.refuse("it must be one of the tokenizer's tokens");
    added_ids[spelling] = *id;
    added_tokens[*id] = {.content = spelling, .id = *id};
  }
  return added_ids.at(spelling);
}

void Pipeline::read_post_processor(const Node& node) {
  for (const Node& stage : stages_of(node, "processors")) {
    const std::string& type = stage["type"].text();
    if (type == "ByteLevel") continue;  // it only trims offsets
    if (type != "TemplateProcessing") stage["type"].refuse("Quern has TemplateProcessing, ByteLevel and Sequence");

    std::vector<int32_t> before;
    int texts = 0;
    for (const Node& part : stage["single"].items()) {
      if (!part["Sequence"].is_null()) {
        ++texts;
        continue;
      }
      const Node ids = stage["special_tokens"][part["SpecialToken"]["id"].text()]["ids"];
      if (ids.size() == 0 || ids.size() > 64) ids.refuse("it must list from 1 to 64 ids");
      for (const Node& id : ids.items()) (texts == 0 ? before : suffix).push_back(id.integer(vocab_size - 1));
    }
    if (texts != 1) stage["single"].refuse("it must hold the text once");
    prefix.insert(prefix.begin(), before.begin(), before.end());
  }
}

void Pipeline::prepare_finders() {
  for (auto& [id, token] : added_tokens) {
    const PieceSink keep = [&text = token.in_text](const Piece& piece) { text = piece.text; };
    Chain{token.normalized ? normalizer.steps : std::span<const Step>(), keep}({token.content});
    (token.normalized ? normalized_finder_ : raw_finder_).add(token);
  }
}

uint64_t Pipeline::digest() const {
  std::string facts;
  for (const auto& [id, token] : added_tokens) {
    facts += fmt::format("{} {} {:d}{:d}{:d}{:d}\n", id, token.content, token.normalized, token.single_word,
                         token.lstrip, token.rstrip);
  }
  for (const auto& [key, id] : special_ids) facts += fmt::format("{} {}\n", key, id);
  const std::string& source = files.at("tokenizer.json");
  return XXH3_64bits_withSeed(facts.data(), facts.size(), XXH3_64bits(source.data(), source.size()));
}

}  // namespace quern::trainers::tokenizing
