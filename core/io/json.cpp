#include <algorithm>

#include <nlohmann/json.hpp>

#include <quern/core/error.h>
#include <quern/core/io/json.h>

namespace quern {
namespace {

using nlohmann::json;

/// Copying and printing a value recurse, so a deep one would overflow the stack.
constexpr int max_depth = 64;

bool is_deeper(const json& value, int levels) {
  if (!value.is_structured()) return false;
  return levels == 0 || std::ranges::any_of(value, [&](const json& item) { return is_deeper(item, levels - 1); });
}

}  // namespace

json parse_json_object(std::string_view text, std::string_view what) {
  json object;
  try {
    object = json::parse(text);
  } catch (const json::exception& error) {
    const std::string_view reason = error.what();
    reject("{} is not valid JSON in UTF-8: {}", what, reason.substr(reason.find(' ') + 1, 300));
  }
  if (!object.is_object()) reject("{} must be a JSON object, not {}", what, object.type_name());
  if (is_deeper(object, max_depth)) reject("{} is nested more than {} levels deep", what, max_depth);
  return object;
}

}  // namespace quern
