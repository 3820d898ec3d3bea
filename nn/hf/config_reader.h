// Typed access to config.json, for the files of this folder.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <string_view>

#include <nlohmann/json.hpp>

#include <quern/nn/hf/config.h>

namespace quern::nn::hf {

/// Reading a key declares it, and writes the value that was taken back into the object. So an export does not
/// depend on the defaults of whoever reads it. A null counts as absent, and a key without a fallback is required.
class ConfigReader {
 public:
  /// `parent` is the top-level key under which a nested object stands.
  explicit ConfigReader(nlohmann::json object, std::string parent = {});

  int64_t integer(const std::string& key, std::optional<int64_t> fallback, int64_t least, int64_t most);
  double number(const std::string& key, std::optional<double> fallback, double least, double most);
  double positive(const std::string& key, std::optional<double> fallback);
  float dropout(const std::string& key, double fallback);
  bool flag(const std::string& key, bool fallback);
  std::string text(const std::string& key, const std::optional<std::string>& fallback);

  /// The value as it stands, or null.
  nlohmann::json peek(const std::string& key);
  bool has(const std::string& key) { return !peek(key).is_null(); }
  /// Whether the key is given, as null.
  bool is_null(const std::string& key) { return !has(key) && object_.contains(key); }
  void set(const std::string& key, nlohmann::json value);
  void drop(const std::string& key);
  /// Moves the value of `alias` to `key`.
  void rename(const std::string& alias, const std::string& key);

  /// Refuses any value but `inactive`, because it asks for `feature`.
  void lacks(const std::string& key, const nlohmann::json& inactive, std::string_view feature);
  /// Throws a ConfigError that gives the key, its value and then `advice`.
  [[noreturn]] void refuse(const std::string& key, std::string_view advice) const;

  const nlohmann::json& object() const { return object_; }
  const std::set<std::string>& declared() const { return declared_; }

 private:
  template <class T>
  nlohmann::json resolve(const std::string& key, const std::optional<T>& fallback);

  nlohmann::json object_;
  std::string parent_;
  std::set<std::string> declared_;
};

}  // namespace quern::nn::hf
