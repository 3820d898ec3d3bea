#include <utility>

#include <quern/nn/hf/config_reader.h>

namespace quern::nn::hf {

using nlohmann::json;

ConfigReader::ConfigReader(json object, std::string parent) : object_(std::move(object)), parent_(std::move(parent)) {}

template <class T>
json ConfigReader::resolve(const std::string& key, const std::optional<T>& fallback) {
  if (!has(key) && fallback) object_[key] = *fallback;
  return peek(key);
}

int64_t ConfigReader::integer(const std::string& key, std::optional<int64_t> fallback, int64_t least, int64_t most) {
  const json value = resolve(key, fallback);
  // Compared as doubles, because an unsigned value past 2^63 would wrap.
  if (!value.is_number_integer() || value.get<double>() < static_cast<double>(least) ||
      value.get<double>() > static_cast<double>(most)) {
    refuse(key, fmt::format("it must be a whole number from {} to {}", least, most));
  }
  return value.get<int64_t>();
}

double ConfigReader::number(const std::string& key, std::optional<double> fallback, double least, double most) {
  const json value = resolve(key, fallback);
  if (!value.is_number() || value.get<double>() < least || value.get<double>() > most) {
    refuse(key, fmt::format("it must be a number from {:g} to {:g}", least, most));
  }
  object_[key] = value.get<double>();  // transformers refuses 1 where it expects 1.0
  return value.get<double>();
}

double ConfigReader::positive(const std::string& key, std::optional<double> fallback) {
  return number(key, fallback, 1e-30, 1e30);
}

float ConfigReader::dropout(const std::string& key, double fallback) {
  const auto rate = static_cast<float>(number(key, fallback, 0, 1));
  if (rate == 1) refuse(key, "a dropout rate must be below 1");
  return rate;
}

bool ConfigReader::flag(const std::string& key, bool fallback) {
  const json value = resolve<bool>(key, fallback);
  if (!value.is_boolean()) refuse(key, "it must be true or false");
  return value.get<bool>();
}

std::string ConfigReader::text(const std::string& key, const std::optional<std::string>& fallback) {
  const json value = resolve(key, fallback);
  if (!value.is_string()) refuse(key, "it must be a name");
  return value.get<std::string>();
}

json ConfigReader::peek(const std::string& key) {
  declared_.insert(key);
  return object_.value(key, json());
}

void ConfigReader::set(const std::string& key, json value) {
  declared_.insert(key);
  object_[key] = std::move(value);
}

void ConfigReader::drop(const std::string& key) {
  declared_.insert(key);
  object_.erase(key);
}

void ConfigReader::rename(const std::string& alias, const std::string& key) {
  if (has(alias)) {
    if (has(key) && peek(key) != peek(alias)) {
      refuse(alias, fmt::format("it is another name for {0}, which is {1}; set only {0}", key, peek(key).dump()));
    }
    set(key, peek(alias));
  }
  drop(alias);
}

void ConfigReader::lacks(const std::string& key, const json& inactive, std::string_view feature) {
  if (has(key) && peek(key) != inactive) {
    refuse(key, fmt::format("Quern has no {}, so it must be {}", feature, inactive.dump()));
  }
}

void ConfigReader::refuse(const std::string& key, std::string_view advice) const {
  const std::string path = parent_.empty() ? key : parent_ + "." + key;
  const std::string value = object_.contains(key) ? object_.at(key).dump() : "missing";
  throw ConfigError(parent_.empty() ? key : parent_, fmt::format("{} is {:.200}: {}", path, value, advice));
}

}  // namespace quern::nn::hf
