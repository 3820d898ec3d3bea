#include <algorithm>
#include <array>

#include <nlohmann/json.hpp>

#include <quern/nn/hf/config.h>
#include <quern/trainers/config/given.h>
#include <quern/trainers/config/inline_keys.h>
#include <quern/trainers/config/suggest.h>

namespace quern::trainers {
namespace {

using nlohmann::json;

constexpr std::string_view prefix = "model.";
constexpr std::array rope_spellings{"rope_parameters", "rope_scaling"};

json to_json(const Value& value) {
  if (value.is_null()) return nullptr;
  if (const auto flag = value.as_bool()) return *flag;
  if (const auto integer = value.as_integer()) return *integer;
  if (const auto real = value.as_real()) return *real;
  if (value.is_scalar()) return value.text;
  json collection = value.kind == Value::Kind::list ? json::array() : json::object();
  for (const Value& item : value.items) {
    (collection.is_array() ? collection.emplace_back() : collection[item.name]) = to_json(item);
  }
  return collection;
}

bool is_of_rope(const Value& value) { return std::ranges::contains(rope_spellings, top_key(value)); }

void set_key(const Value& value, json& object) {
  const std::string key = top_key(value);
  std::string inner = value.name.substr(prefix.size() + key.size());
  if (inner == ".type" && is_of_rope(value)) inner = ".rope_type";
  if (!inner.empty() && !object[key].is_object()) object[key] = json::object();
  (inner.empty() ? object[key] : object[key][inner.substr(1)]) = to_json(value);
}

/// Takes all of RoPE's keys out of `object`, as one mapping in the newer spelling.
json take_rope(json& object) {
  json rope{{"rope_theta", object["rope_theta"]}};
  object.erase("rope_theta");
  for (const char* name : rope_spellings) {
    if (json& part = object[name]; part.is_object()) {
      if (part.contains("type")) part.emplace("rope_type", part["type"]);
      part.erase("type");
      rope.update(part);
    }
    object.erase(name);
  }
  return rope;
}

/// A key that Quern does not know may stand in a file, and so in a resolved config, but is otherwise misspelt.
void check_rope_names(const Value& value, const json& object, const json& from_file) {
  const auto path_of = [&](std::string_view key) { return fmt::format("{}{}.{}", prefix, top_key(value), key); };
  std::vector<std::string> known = declared_paths();
  known.push_back(fmt::format("{}{}", prefix, top_key(value)));
  for (const std::string_view key : nn::hf::rope_keys()) known.push_back(path_of(key));
  const json& rope = object.at(top_key(value));
  if (!rope.is_object()) return;
  for (const auto& [key, given] : rope.items()) {
    if (!from_file.contains(key) && !std::ranges::contains(known, path_of(key)))
      reject_unknown_key(value.origin, path_of(key), known);
  }
}

}  // namespace

std::string top_key(const Value& value) {
  return value.name.substr(prefix.size(), value.name.find('.', prefix.size()) - prefix.size());
}

void set_inline_keys(const std::vector<Value>& values, json& object) {
  const auto given = std::ranges::find_if(values, is_of_rope);
  const std::string spelling = given == values.end() ? "rope_scaling" : top_key(*given);
  json scaling = json::object();
  json theta;
  if (given != values.end() || std::ranges::contains(values, "rope_theta", top_key)) {
    scaling = take_rope(object);
    theta = scaling["rope_theta"];
    scaling.erase("rope_theta");
    if (!scaling.empty()) object[spelling] = scaling;
  }
  for (const Value& value : values) {
    set_key(value, object);
    if (is_of_rope(value)) check_rope_names(value, object, scaling);
  }
  if (!theta.is_null() && !object.value(spelling, json()).contains("rope_theta")) object.emplace("rope_theta", theta);
}

}  // namespace quern::trainers
