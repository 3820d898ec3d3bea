#include <algorithm>
#include <array>

#include <nlohmann/json.hpp>

#include <quern/core/io/json.h>
#include <quern/nn/hf/config.h>
#include <quern/trainers/config/given.h>
#include <quern/trainers/config/inline_keys.h>
#include <quern/trainers/config/model.h>
#include <quern/trainers/config/registry.h>
#include <quern/trainers/config/suggest.h>
#include <quern/trainers/config/yaml.h>

namespace quern::trainers {
namespace {

using nlohmann::json;

std::string dump(const json& value) { return value.dump(-1, ' ', false, json::error_handler_t::replace); }

/// The config.json that the run starts from, if any.
struct BaseFile {
  std::string path;
  std::string text;
  json object = json::object();

  std::string origin_of(const std::string& key) const {
    const size_t at = text.find(quote(key));
    return at == std::string::npos ? path : fmt::format("{}:{}", path, line_at(text, at));
  }
};

BaseFile read_base(const Config& config) {
  const auto& folder = config.model.from_pretrained;
  const auto path = folder ? *folder / "config.json" : config.model.config;
  if (!path) return {};
  try {
    if (std::error_code error; folder && !is_directory(*folder, error)) {
      reject("{} is not a folder; download the model first, and give its path", folder->string());
    }
    if (std::error_code error; folder && !exists(*path, error) && exists(*folder / "checkpoints", error)) {
      reject("{} is a run's folder; make a model of it with train export first", folder->string());
    }
    BaseFile base{*path, read_config_file(*path)};
    base.object = parse_json_object(base.text, base.path);
    return base;
  } catch (const InputError& error) {
    reject("{}: {}", config.cite(folder ? "model.from_pretrained" : "model.config"), error.what());
  }
}

[[noreturn]] void reject_missing_model(const std::vector<Value>& values, const std::string& sources) {
  const std::vector<std::string> ways{"model", "model.from_pretrained", "model.config", "model.model_type"};
  for (const Value& value : values) {
    if (nearest_key(value.name, ways)) reject_unknown_key(value.origin, value.name, ways);
  }
  reject("{}: there is no model; give model.from_pretrained, model.config or model.model_type", sources);
}

void check_names(const std::vector<Value>& values, const std::vector<std::string>& model_keys) {
  std::vector<std::string> known = declared_paths();
  for (const std::string& key : model_keys) known.push_back("model." + key);
  for (const Value& value : values) {
    const std::string path = "model." + top_key(value);
    if (!std::ranges::contains(known, path)) reject_unknown_key(value.origin, path, known);
  }
}

/// transformers' default ids would be ordinary tokens of this tokenizer, or lie past its vocabulary.
void default_to(const Tokenizer& tokenizer, json& object) {
  if (object["vocab_size"].is_null()) object["vocab_size"] = tokenizer.vocab_size();
  const auto id = [](std::optional<int32_t> token) { return token ? json(*token) : json(); };
  object.emplace("bos_token_id", id(tokenizer.bos()));
  object.emplace("eos_token_id", id(tokenizer.eos()));
  object.emplace("pad_token_id", nullptr);
}

void apply_balancing(ModelConfig& model) {
  model.decoder.balancing = model.balancing.value_or(model.decoder.balancing);
  model.decoder.bias_update_rate = static_cast<float>(model.bias_update_rate);
  model.decoder.z_loss_coef = static_cast<float>(model.z_loss_coef);
}

/// The value of `key`, which has the type of `fallback`, or else that. It is written back in its type.
ModelKeys::Value settle(const std::string& key, const ModelKeys::Value& fallback, json& object) {
  json& given = object[key];
  const std::array<std::pair<bool, const char*>, 4> kinds{{{given.is_boolean(), "true or false"},
                                                           {given.is_number_integer(), "an integer"},
                                                           {given.is_number(), "a number"},
                                                           {given.is_string(), "text"}}};
  if (const auto [fits, kind] = kinds[fallback.index()]; !fits && !given.is_null())
    throw nn::hf::ConfigError(key, fmt::format("{} must be {}, but is {}", key, kind, dump(given)));
  return std::visit(
      [&]<class T>(const T& otherwise) -> ModelKeys::Value {
        T value = given.is_null() ? otherwise : given.get<T>();
        given = value;
        return value;
      },
      fallback);
}

void resolve_registered(const RegisteredModel& registered, const std::vector<Value>& values, json& object,
                        ModelConfig& model) {
  ModelKeys keys{registered.defaults};
  keys.values.emplace("vocab_size", 0);
  std::vector<std::string> names{"model_type", "eos_token_id"};
  for (auto& [key, value] : keys.values) {
    names.push_back(key);
    // Text stays text, though it reads as a flag or a number.
    const auto given = std::ranges::find(values, "model." + key, &Value::name);
    if (given != values.end() && given->is_scalar() && std::holds_alternative<std::string>(value))
      model.inline_keys[key] = dump(object[key] = given->text);
    value = settle(key, value, object);
  }
  check_names(values, names);
  names.append_range(std::array{"bos_token_id", "pad_token_id"});  // which `default_to` adds
  for (const auto& [key, value] : object.items()) {
    if (!std::ranges::contains(names, key))
      throw nn::hf::ConfigError(key, fmt::format("{} is not a key of {}", key, object["model_type"].dump()));
  }
  model.decoder.vocab_size = keys.get<int64_t>("vocab_size");
  if (model.decoder.vocab_size < 1) {
    throw nn::hf::ConfigError("vocab_size", fmt::format("vocab_size is {}; set it above 0, or give data.tokenizer",
                                                        model.decoder.vocab_size));
  }
  model.decoder.json = dump(object);
  model.registered = [make = registered.make, keys] { return make(keys); };
}

}  // namespace

void resolve_model(const std::vector<Value>& values, const std::string& sources, Config& config) {
  const BaseFile base = read_base(config);
  json object = base.object;
  set_inline_keys(values, object);
  for (const Value& value : values) {
    config.model.inline_keys[top_key(value)] = dump(object[top_key(value)]);
    config.origins["model." + top_key(value)] = value.origin;
  }
  if (base.path.empty() && !object.contains("model_type")) reject_missing_model(values, sources);
  if (config.data.tokenizer) default_to(*config.data.tokenizer, object);

  try {
    if (config.model.from_pretrained && !object.value("quantization_config", json()).is_null()) {
      throw nn::hf::ConfigError("quantization_config", "quantization_config is set: Quern loads no quantized weights");
    }
    if (const json type = object.value("model_type", json()); type.is_string()) {  // or parse_config refuses it
      if (const auto found = registered_models().find(type); found != registered_models().end())
        return resolve_registered(found->second, values, object, config.model);
      check_names(values, nn::hf::config_keys(type.get<std::string>()));
    }
    config.model.decoder = nn::hf::parse_config(dump(object));
    apply_balancing(config.model);
  } catch (const nn::hf::ConfigError& error) {
    std::string fault = error.what();
    if (error.key() == "model_type") {
      for (const auto& [name, model] : registered_models()) fault += ", " + name;
    }
    const auto given = config.origins.find("model." + error.key());
    if (given != config.origins.end()) reject("{}: model.{}", given->second, fault);
    if (base.path.empty()) reject("{}: by default, model.{}", sources, fault);
    reject("{}: {}", base.origin_of(error.key()), fault);
  }
}

}  // namespace quern::trainers
