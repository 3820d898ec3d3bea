#include <algorithm>
#include <array>
#include <map>

#include <quern/nn/hf/config.h>
#include <quern/trainers/config/given.h>
#include <quern/trainers/config/keys.h>
#include <quern/trainers/config/registry.h>
#include <quern/trainers/config/suggest.h>
#include <quern/trainers/config/yaml.h>

namespace quern::trainers {
namespace {

constexpr size_t max_keys = 1000;

bool is_declared(const std::string& path) { return std::ranges::contains(declared_paths(), path); }

bool is_run_length(const Value& value) {
  constexpr std::array lengths{"training.steps", "training.epochs", "training.tokens"};
  return std::ranges::contains(lengths, value.name) && !value.is_null();
}

/// Anything under `model` but one of our own keys or sections that has strayed there. A registered model may have a
/// key of the same name, such as eps.
bool may_be_the_models(const std::string& path) {
  const auto strayed = [&](const std::string& own) { return path == "model." + name_of(own); };
  const auto declares = [&](const auto& model) { return model.second.defaults.contains(name_of(path)); };
  return path.starts_with("model.") &&
         (std::ranges::none_of(declared_paths(), strayed) || std::ranges::any_of(registered_models(), declares));
}

[[noreturn]] void reject_unknown(const Value& value) {
  std::vector<std::string> known = declared_paths();
  if (!value.name.starts_with("model.")) {
    for (const char* type : {"llama", "gpt2"}) {
      for (const std::string& key : nn::hf::config_keys(type)) known.push_back("model." + key);
    }
  }
  reject_unknown_key(value.origin, value.name, known);
}

/// Appends the values under `value`, whose name is its full path.
void flatten(Value value, std::vector<Value>& flat) {
  const bool section = value.name.empty() || (is_declared(value.name) && section_of(value.name).empty());
  if (!section) {
    if (!is_declared(value.name) && !may_be_the_models(value.name)) reject_unknown(value);
    if (flat.size() == max_keys) reject("{}: a config cannot have more than {} keys", value.origin, max_keys);
    flat.push_back(std::move(value));
    return;
  }
  if (value.kind != Value::Kind::map && !value.is_null()) {
    reject("{}: {} is {}, but must hold lines of `key: value`", value.origin,
           value.name.empty() ? "the config" : value.name, value);
  }
  for (Value& item : value.items) {
    if (!value.name.empty()) item.name = value.name + "." + item.name;
    flatten(std::move(item), flat);
  }
}

Value parse_override(const std::string& text) {
  const std::string source = fmt::format("override `{}`", text);
  const size_t equals = text.find('=');
  if (equals == 0 || equals == std::string::npos) reject("{} must have the form section.key=value", source);
  Value value = parse_yaml(text.substr(equals + 1), source);
  value.name = text.substr(0, equals);
  value.origin = source;
  return value;
}

/// Lays one file or override over the values so far.
void overlay(Value source, std::vector<Value>& values) {
  std::vector<Value> later;
  flatten(std::move(source), later);
  std::map<std::string, std::string> origins;
  for (const Value& value : later) {
    // A map cannot hold a key twice, but `run: {seed: 1}` and `run.seed: 2` are different keys to YAML.
    if (const auto [first, fresh] = origins.emplace(value.name, value.origin); !fresh) {
      reject("{}: {} is given twice, first at {}; keep one", value.origin, value.name, first->second);
    }
    const bool adds_fields = is_declared(value.name) && value.kind == Value::Kind::map;
    std::erase_if(values, [&](const Value& earlier) {
      return (earlier.name == value.name && !adds_fields) || (is_run_length(earlier) && is_run_length(value));
    });
  }
  values.append_range(later);
}

/// Whether it lies within one of our own keys, as model.lora.r does.
bool is_field(const std::string& path) {
  return is_declared(section_of(path)) && !section_of(section_of(path)).empty();
}

void put(Value value, std::vector<Value>& values) {
  std::erase_if(values, [&](const Value& earlier) { return earlier.name == value.name; });
  values.push_back(std::move(value));
}

/// A mapping keeps the fields of an earlier one that it does not give itself.
void merge(Value key, std::vector<Value>& values) {
  const auto earlier = std::ranges::find(values, key.name, &Value::name);
  if (key.kind == Value::Kind::map && earlier != values.end() && earlier->kind == Value::Kind::map) {
    for (Value& field : std::exchange(key.items, earlier->items)) put(std::move(field), key.items);
  }
  put(std::move(key), values);
}

/// model.lora.r=2 as model.lora={r: 2}.
Value as_mapping(Value field) {
  Value key{.kind = Value::Kind::map, .name = section_of(field.name), .origin = field.origin};
  field.name = name_of(field.name);
  key.items.push_back(std::move(field));
  return key;
}

}  // namespace

const std::vector<std::string>& declared_paths() {
  static const std::vector<std::string> paths = [] {
    Config config;
    std::vector<std::string> all;
    for (const Key& key : keys_of(config)) {
      if (!std::ranges::contains(all, section_of(key.path))) all.push_back(section_of(key.path));
      all.push_back(key.path);
    }
    return all;
  }();
  return paths;
}

GivenValues gather_values(const std::vector<std::filesystem::path>& files, const std::vector<std::string>& overrides) {
  std::vector<Value> values;
  for (const auto& file : files) overlay(parse_yaml_file(file), values);
  for (const std::string& text : overrides) overlay(parse_override(text), values);
  GivenValues given;
  for (Value& value : values) {
    if (is_declared(value.name)) {
      merge(std::move(value), given.declared);
    } else if (is_field(value.name)) {
      merge(as_mapping(std::move(value)), given.declared);
    } else {
      given.model.push_back(std::move(value));
    }
  }
  return given;
}

}  // namespace quern::trainers
