// The files of a tokenizer's folder.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>

#include <quern/trainers/tokenizer/json.h>
#include <quern/trainers/tokenizer/tokenizer.h>

namespace quern::trainers::tokenizing {

class Sources {
 public:
  /// Reads tokenizer.json from `path`, under whatever name, and those of the other files that lie beside it.
  static TokenizerFiles read(const std::filesystem::path& path);
  static TokenizerFiles of_bytes();

  /// `path` is where tokenizer.json is said to be.
  Sources(const TokenizerFiles& files, const std::filesystem::path& path);

  Node tokenizer() const { return node("tokenizer.json"); }
  Node tokenizer_config() const { return node("tokenizer_config.json"); }
  Node model_config() const { return node("config.json"); }
  /// Null if no file has this key, which is one such as "eos_token".
  Node special_token(const std::string& key) const;
  std::string chat_template() const;

  /// tokenizer.json as it was, and one tokenizer_config.json that stands for all the other files.
  TokenizerFiles normal_form(const std::map<std::string, std::string>& special_tokens) const;
  static void set_chat_template(TokenizerFiles& files, std::string_view chat_template);

 private:
  struct Parsed {
    std::string path;
    std::shared_ptr<const nlohmann::json> object;
  };

  Node node(const std::string& name) const { return {*parsed_.at(name).object, parsed_.at(name).path}; }
  std::optional<std::string_view> text(const std::string& name) const;

  const TokenizerFiles& files_;
  std::filesystem::path path_;
  std::map<std::string, Parsed> parsed_;
};

}  // namespace quern::trainers::tokenizing
