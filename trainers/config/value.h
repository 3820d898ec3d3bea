#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <quern/core/error.h>

namespace quern::trainers {

/// A YAML node. A scalar stays text until a key says what it must be, so a folder named 007 keeps its zeros.
struct Value {
  enum class Kind : uint8_t { null, plain, quoted, list, map };

  Kind kind = Kind::null;
  std::string text;
  std::vector<Value> items;
  std::string name;    ///< of an item of a map
  std::string origin;  ///< such as "tiny.yaml:12"

  bool is_null() const { return kind == Kind::null; }
  bool is_scalar() const { return kind == Kind::plain || kind == Kind::quoted; }

  std::optional<bool> as_bool() const;
  /// Finite numbers only.
  std::optional<double> as_real() const;
  /// Also takes whole numbers that are written as 1e9 or 1_000_000.
  std::optional<int64_t> as_integer() const;
};

/// As the user wrote it, cut short if it is long.
std::string to_string(const Value& value);

/// A YAML scalar that reads back as exactly this text.
std::string quote(std::string_view text);

}  // namespace quern::trainers

template <>
struct fmt::formatter<quern::trainers::Value> : quern::FormatsAsString {};
