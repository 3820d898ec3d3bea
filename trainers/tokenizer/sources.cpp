#include <nlohmann/json.hpp>

#include <quern/core/error.h>
#include <quern/core/io/json.h>
#include <quern/core/io/mapped_file.h>
#include <quern/trainers/tokenizer/sources.h>
#include <quern/trainers/tokenizer/utf8.h>
#include <quern/trainers/tokenizer/vocabulary.h>

namespace quern::trainers::tokenizing {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr size_t max_file_bytes = size_t{256} << 20;

std::string content_of(const fs::path& path) {
  const MappedFile file(path);
  if (file.text().size() > max_file_bytes) {
    reject("{} has {} bytes, and the limit for a tokenizer's file is {}", path.string(), file.text().size(),
           max_file_bytes);
  }
  return std::string(file.text());
}

}  // namespace

TokenizerFiles Sources::read(const fs::path& path) {
  std::error_code ignored;
  if (path.extension() == ".model" ||
      (!fs::exists(path, ignored) && (fs::exists(path.parent_path() / "tokenizer.model", ignored) ||
                                      fs::exists(path.parent_path() / "merges.txt", ignored)))) {
    reject(
        "cannot read {}: Quern needs a tokenizer.json, not tokenizer.model or merges.txt; transformers writes one "
        "with AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)",
        path.string());
  }
  TokenizerFiles files{{"tokenizer.json", content_of(path)}};
  for (const char* name : {"tokenizer_config.json", "special_tokens_map.json", "config.json", "chat_template.jinja"}) {
    if (fs::exists(path.parent_path() / name, ignored)) files[name] = content_of(path.parent_path() / name);
  }
  return files;
}

// With byte fallback and not ByteLevel, so that EOS is spelt as the zero byte and cannot be mistaken for other text.
TokenizerFiles Sources::of_bytes() {
  json tokenizer = json::parse(R"({
    "version": "1.0",
    "added_tokens": [{"id": 0, "content": "\u0000", "special": true, "normalized": false, "single_word": false,
                      "lstrip": false, "rstrip": false}],
    "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]},
    "model": {"type": "BPE", "byte_fallback": true, "merges": []}})");
  for (int byte = 0; byte < 256; ++byte) {
    tokenizer["model"]["vocab"][byte < 0x80 ? std::string{static_cast<char>(byte)} : fallback_spelling(byte)] = byte;
  }
  return {{"tokenizer.json", tokenizer.dump(2) + "\n"}, {"tokenizer_config.json", R"({"eos_token": "\u0000"})"}};
}

Sources::Sources(const TokenizerFiles& files, const fs::path& path) : files_(files), path_(path) {
  if (!text("tokenizer.json")) reject("{} is missing", path.string());
  for (const std::string name : {"tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "config.json"}) {
    const std::string place = name == "tokenizer.json" ? path : path.parent_path() / name;
    parsed_[name] = {place, std::make_shared<json>(parse_json_object(text(name).value_or("{}"), place))};
  }
}

std::optional<std::string_view> Sources::text(const std::string& name) const {
  const auto file = files_.find(name);
  if (file == files_.end()) return std::nullopt;
  return std::string_view(file->second).substr(file->second.starts_with(byte_order_mark) ? byte_order_mark.size() : 0);
}

// transformers prefers special_tokens_map.json only beside a config from before added_tokens_decoder.
Node Sources::special_token(const std::string& key) const {
  const Node in_config = tokenizer_config()[key];
  const Node in_map = node("special_tokens_map.json")[key];
  const bool old_config = tokenizer_config()["added_tokens_decoder"].is_null();
  return !in_map.is_null() && (old_config || in_config.is_null()) ? in_map : in_config;
}

std::string Sources::chat_template() const {
  if (const auto source = text("chat_template.jinja")) {
    if (const size_t valid = valid_prefix(*source); valid < source->size()) {
      reject("{} is not UTF-8 at byte {}", (path_.parent_path() / "chat_template.jinja").string(), valid);
    }
    return std::string(*source);
  }
  const Node given = tokenizer_config()["chat_template"];
  if (!given.is_list()) return given.text("");
  for (const Node& named : given.items()) {
    if (named["name"].text() == "default") return named["template"].text();
  }
  return {};
}

TokenizerFiles Sources::normal_form(const std::map<std::string, std::string>& special_tokens) const {
  json config = *parsed_.at("tokenizer_config.json").object;
  for (const auto& [key, value] : parsed_.at("special_tokens_map.json").object->items()) config.emplace(key, value);
  for (const auto& [key, spelling] : special_tokens) config[key] = spelling;
  // A model's own class would rebuild the pipeline from these keys, where this one takes tokenizer.json as it is.
  config["tokenizer_class"] = "PreTrainedTokenizerFast";
  for (const char* key : {"auto_map", "add_prefix_space", "add_bos_token", "add_eos_token"}) config.erase(key);
  config.emplace("model_input_names", json::array({"input_ids", "attention_mask"}));
  if (text("chat_template.jinja")) config["chat_template"] = chat_template();
  return {{"tokenizer.json", std::string(*text("tokenizer.json"))}, {"tokenizer_config.json", config.dump(2) + "\n"}};
}

void Sources::set_chat_template(TokenizerFiles& files, std::string_view chat_template) {
  std::string& text = files.at("tokenizer_config.json");
  json config = json::parse(text);
  config["chat_template"] = chat_template;
  text = config.dump(2) + "\n";
}

}  // namespace quern::trainers::tokenizing
