#include <algorithm>

#include <fmt/ranges.h>

#include <quern/trainers/blaming.h>
#include <quern/trainers/config/config.h>
#include <quern/trainers/config/given.h>
#include <quern/trainers/config/keys.h>
#include <quern/trainers/config/model.h>
#include <quern/trainers/config/yaml.h>
#include <quern/trainers/data/files.h>

namespace quern::trainers {
namespace {

/// null takes back an earlier value. Where that would bring in a default unseen, as for max_grad_norm, it is an error.
bool unsets(const Value& value, const Key& key) {
  return value.is_null() && (key.fallback == Key::unset || key.fallback == "[]" || key.optimizer);
}

void read_keys(const std::vector<Value>& values, const std::string& sources, Config& config) {
  for (const Key& key : keys_of(config)) {
    const auto value = std::ranges::find(values, key.path, &Value::name);
    if (value != values.end() && !unsets(*value, key)) {
      if (!key.read(*value)) reject("{}: {} is {}, but must be {}", value->origin, key.path, *value, key.expects);
      config.origins[key.path] = value->origin;
    } else if (key.has_default()) {
      require(key.read(parse_yaml(key.fallback, key.path)), "the default of {} is not {}", key.path, key.expects);
    } else if (key.fallback == Key::required) {
      reject("{}: {} is missing, and must be {}. {}", sources, key.path, key.expects, key.help);
    }
  }
}

std::filesystem::path default_run_dir(const std::vector<std::filesystem::path>& files) {
  std::vector<std::string> names;
  names.reserve(files.size());
  for (const auto& file : files) names.push_back(file.stem());
  return fmt::format("runs/{}", fmt::join(names, "-"));
}

void choose_tokenizer(Config& config) {
  DataConfig& data = config.data;
  const auto& folder = config.model.from_pretrained;
  const std::string key = data.tokenizer_path ? "data.tokenizer" : "model.from_pretrained";
  if (std::error_code absent; !data.tokenizer_path && folder && exists(*folder / "tokenizer.json", absent)) {
    data.tokenizer_path = *folder / "tokenizer.json";
  }
  if (!data.tokenizer_path && !folder && !has_tokens(data)) data.tokenizer_path = "bytes";
  if (data.tokenizer_path)
    data.tokenizer = blaming(config.cite(key), [&] { return open_tokenizer(*data.tokenizer_path); });
}

}  // namespace

Tokenizer open_tokenizer(const std::filesystem::path& name) {
  return name == "bytes" ? Tokenizer::bytes() : Tokenizer::open(name);
}

Config load_config(const std::vector<std::filesystem::path>& files, const std::vector<std::string>& overrides) {
  if (files.empty()) reject("no config file was given");
  const GivenValues given = gather_values(files, overrides);
  const std::string sources = fmt::to_string(fmt::join(std::vector<std::string>(files.begin(), files.end()), ", "));

  Config config;
  read_keys(given.declared, sources, config);
  if (config.run.dir.empty()) config.run.dir = default_run_dir(files);
  choose_tokenizer(config);

  // Once before the model's files are opened, since a clash explains more than a missing file, and once for the model.
  check_combinations(config, {});
  resolve_model(given.model, sources, config);
  check_combinations(config, {});
  return config;
}

Config load_words(const std::vector<std::string>& words) {
  std::vector<std::filesystem::path> files;
  std::vector<std::string> overrides;
  for (const std::string& word : words) {
    std::error_code unreadable;
    if (!word.contains('=') || std::filesystem::is_regular_file(word, unreadable)) {
      files.emplace_back(word);
    } else {
      overrides.push_back(word);
    }
  }
  return load_config(files, overrides);
}

}  // namespace quern::trainers
