#include <algorithm>
#include <cctype>
#include <utility>

#include <quern/trainers/tokenizer/jinja/value.h>
#include <quern/trainers/tokenizer/utf8.h>

namespace quern::trainers::jinja {
namespace {

using namespace tokenizing;

[[noreturn]] void lacks(std::string_view kind, std::string_view name) {
  reject("Quern lacks the {} '{}', or this use of it", kind, name);
}

std::string strip(std::string_view text, const Value& characters, bool left, bool right) {
  const auto goes = [&](size_t at) {
    const auto [code, size] = character_at(text, at);
    if (const auto* set = characters.get_if<std::string>()) return set->contains(text.substr(at, size));
    return is_space(code) || (code >= 0x1C && code <= 0x1F);  // Python also counts the ASCII separators
  };
  while (left && !text.empty() && goes(0)) text.remove_prefix(character_at(text, 0).size);
  while (right && !text.empty() && goes(text.size() - character_before(text, text.size()).size)) {
    text.remove_suffix(character_before(text, text.size()).size);
  }
  return std::string(text);
}

List split(std::string_view text, std::string_view separator, int64_t limit) {
  List parts;
  for (size_t at = 0; limit-- != 0 && (at = text.find(separator)) != std::string_view::npos;) {
    parts.emplace_back(std::string(text.substr(0, at)));
    text.remove_prefix(at + separator.size());
  }
  parts.emplace_back(std::string(text));
  return parts;
}

std::string change_case(std::string_view name, std::string text) {
  for (size_t at = 0; at < text.size(); ++at) {
    if (byte_of(text[at]) >= 0x80) reject("Quern has '{}' only for ASCII", name);
    const bool upper = name == "upper" || (name == "capitalize" && at == 0);
    text[at] = static_cast<char>(upper ? std::toupper(text[at]) : std::tolower(text[at]));
  }
  return text;
}

List select_by_attribute(const Value& list, const Arguments& arguments, bool wanted) {
  List kept;
  for (const Value& item : list.items()) {
    const Value field = item.at(arguments[0]);
    const bool passes =
        arguments.positional.size() > 1 ? apply_test(arguments[1].text(), field, {{arguments[2]}}) : field.is_true();
    if (passes == wanted) kept.push_back(item);
  }
  return kept;
}

Value arithmetic(std::string_view name, int64_t left, int64_t right) {
  if (std::max(std::abs(left), std::abs(right)) > INT32_MAX) reject("a number is too large for '{}'", name);
  if (name == "<") return left < right;
  if (name == "<=") return left <= right;
  if (name == ">") return left > right;
  if (name == ">=") return left >= right;
  if (name == "+") return left + right;
  if (name == "-") return left - right;
  if (name == "*") return left * right;
  if (right == 0 || (name != "%" && name != "//")) lacks("operator", name);
  const int64_t remainder = (left % right + right) % right;
  return name == "%" ? remainder : (left - remainder) / right;
}

}  // namespace

Value apply_operator(std::string_view name, const Value& left, const Value& right) {
  if (name == "==" || name == "!=") return (left == right) == (name == "==");
  if (name == "in" || name == "not in") return right.contains(left) == (name == "in");
  if (name == "~") return left.text() + right.text();
  if (name == "+" && left.is<std::string>()) return left.as<std::string>() + right.as<std::string>();
  if (name == "+" && left.is<List>()) {
    List both = left.as<List>();
    both.append_range(right.as<List>());
    return both;
  }
  return arithmetic(name, left.as<int64_t>(), right.as<int64_t>());
}

Value apply_filter(std::string_view name, const Value& value, const Arguments& arguments) {
  if (!arguments.named.empty()) lacks("filter", name);
  if (name == "trim") return strip(value.text(), arguments[0], true, true);
  if (name == "string" || name == "safe") return value.text();
  if (name == "length" || name == "count") return std::ssize(value.items());
  if (name == "list") return value.items();
  if (name == "first" || name == "last") return value.at(int64_t{name == "first" ? 0 : -1});
  if (name == "selectattr" || name == "rejectattr") return select_by_attribute(value, arguments, name == "selectattr");
  if (name == "default") {
    return value.is<Undefined>() || (arguments[1].is_true() && !value.is_true()) ? arguments[0] : value;
  }
  if (name == "join" && arguments.positional.size() < 2) {
    std::string text;
    for (bool first = true; const Value& item : value.items()) {
      text += (std::exchange(first, false) ? "" : arguments[0].text()) + item.text();
    }
    return text;
  }
  if (name == "upper" || name == "lower" || name == "capitalize" || name == "replace") {
    return call_method(name, value.text(), arguments);
  }
  lacks("filter", name);
}

bool apply_test(std::string_view name, const Value& value, const Arguments& arguments) {
  if (name == "defined" || name == "undefined") return (value == Value()) == (name == "undefined");
  if (name == "none") return value == None();
  if (name == "true" || name == "false") return value == Value(name == "true");
  if (name == "string") return value.is<std::string>();
  if (name == "mapping") return value.is<Object>();
  if (name == "iterable" || name == "sequence") {
    return !value.is<None>() && !value.is<bool>() && !value.is<int64_t>();
  }
  if (name == "odd" || name == "even") return (value.as<int64_t>() % 2 == 0) == (name == "even");
  if (name == "equalto" || name == "eq" || name == "==") return value == arguments[0];
  if (name == "ne" || name == "!=") return value != arguments[0];
  if (name == "in") return arguments[0].contains(value);
  lacks("test", name);
}

Value call_method(std::string_view name, const Value& value, const Arguments& arguments) {
  const size_t count = arguments.positional.size();
  if (name == "get" && value.is<Object>()) {
    return value.contains(arguments[0]) ? value.at(arguments[0]) : count > 1 ? arguments[1] : None();
  }
  if (!value.is<std::string>() || !arguments.named.empty()) lacks("method", name);
  const auto& text = value.as<std::string>();
  if (name == "strip" || name == "lstrip" || name == "rstrip") {
    return strip(text, arguments[0], name != "rstrip", name != "lstrip");
  }
  if (name == "startswith" && count == 1) return text.starts_with(arguments[0].as<std::string>());
  if (name == "endswith" && count == 1) return text.ends_with(arguments[0].as<std::string>());
  if (name == "upper" || name == "lower" || name == "capitalize") return change_case(name, text);
  if (name == "split" && arguments[0].is_true()) {
    return split(text, arguments[0].as<std::string>(), count > 1 ? arguments[1].as<int64_t>() : -1);
  }
  if (name == "replace" && count == 2 && arguments[0].is_true()) {
    return replace_all(text, arguments[0].as<std::string>(), arguments[1].as<std::string>());
  }
  lacks("method", name);
}

Value call_function(std::string_view name, const Arguments& arguments) {
  if (name == "raise_exception") reject("the template refuses this conversation: {}", arguments[0].text());
  if (name == "namespace" && arguments.positional.empty()) return arguments.named;
  lacks("function", name);
}

}  // namespace quern::trainers::jinja
