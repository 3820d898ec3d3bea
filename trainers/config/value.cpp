#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>

#include <fmt/ranges.h>

#include <quern/trainers/config/value.h>

namespace quern::trainers {
namespace {

template <class Number>
std::optional<Number> parse_number(std::string text) {
  if (text.starts_with('_') || text.ends_with('_') || text.starts_with("+-")) return std::nullopt;
  if (text.starts_with('+')) text.erase(0, 1);
  std::erase(text, '_');
  Number number{};
  const char* end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(text.data(), end, number);
  return error == std::errc{} && stop == end ? std::optional(number) : std::nullopt;
}

}  // namespace

std::optional<bool> Value::as_bool() const {
  constexpr std::array yes{"true", "True", "TRUE", "yes", "Yes", "YES", "on", "On", "ON"};
  constexpr std::array no{"false", "False", "FALSE", "no", "No", "NO", "off", "Off", "OFF"};
  if (std::ranges::contains(yes, text)) return true;
  if (std::ranges::contains(no, text)) return false;
  return std::nullopt;
}

std::optional<double> Value::as_real() const {
  const auto real = parse_number<double>(text);
  return real && std::isfinite(*real) ? real : std::nullopt;
}

std::optional<int64_t> Value::as_integer() const {
  if (const auto integer = parse_number<int64_t>(text)) return integer;
  const auto real = as_real();
  if (!real || *real != std::trunc(*real) || std::abs(*real) > 0x1p53) return std::nullopt;
  // 2.000 is two to some people and two thousand to others.
  if (text.ends_with(".000")) return std::nullopt;
  return static_cast<int64_t>(*real);
}

std::string to_string(const Value& value) {
  constexpr size_t longest = 200;
  const bool map = value.kind == Value::Kind::map;
  std::vector<std::string> items;
  items.reserve(value.items.size());
  for (const Value& item : value.items) items.push_back((map ? item.name + ": " : "") + to_string(item));

  std::string text = value.text;
  if (value.is_null()) text = "empty";
  if (value.kind == Value::Kind::quoted) text = quote(value.text);
  if (value.kind == Value::Kind::list) text = fmt::format("[{}]", fmt::join(items, ", "));
  if (map) text = fmt::format("{{{}}}", fmt::join(items, ", "));
  return text.size() > longest ? text.substr(0, longest) + "..." : text;
}

std::string quote(std::string_view text) {
  std::string quoted = "\"";
  for (const char c : text) {
    if (c == '"' || c == '\\') quoted += '\\';
    quoted += static_cast<unsigned char>(c) < ' ' ? fmt::format("\\x{:02x}", c) : std::string(1, c);
  }
  return quoted + '"';
}

}  // namespace quern::trainers
