#include <algorithm>
#include <array>
#include <utility>

#include <quern/trainers/tokenizer/jinja/value.h>
#include <quern/trainers/tokenizer/utf8.h>

namespace quern::trainers::jinja {

Value::Value(std::string text) : data_(std::make_shared<const std::string>(std::move(text))) {}
Value::Value(List list) : data_(std::make_shared<const List>(std::move(list))) {}
Value::Value(Object object) : data_(std::make_shared<const Object>(std::move(object))) {}

std::string_view Value::kind() const {
  constexpr std::array names{"an undefined value", "none", "a boolean", "a number", "a string", "a list", "an object"};
  return names[data_.index()];
}

bool Value::is_true() const {
  if (const auto* flag = get_if<bool>()) return *flag;
  if (const auto* number = get_if<int64_t>()) return *number != 0;
  if (const auto* text = get_if<std::string>()) return !text->empty();
  if (const auto* list = get_if<List>()) return !list->empty();
  return is<Object>() && !as<Object>().empty();
}

std::string Value::text() const {
  if (is<Undefined>()) return {};
  if (is<None>()) return "None";
  if (const auto* flag = get_if<bool>()) return *flag ? "True" : "False";
  if (const auto* number = get_if<int64_t>()) return std::to_string(*number);
  return as<std::string>();
}

List Value::items() const {
  List items;
  if (const auto* text = get_if<std::string>()) {
    for (size_t at = 0; at < text->size(); at += items.back().as<std::string>().size()) {
      items.emplace_back(text->substr(at, tokenizing::character_at(*text, at).size));
    }
  } else if (!is<Undefined>()) {
    items = as<List>();
  }
  return items;
}

Value Value::at(const Value& key) const {
  if (is<Undefined>()) reject("an undefined value has no '{}'", key.text());
  if (const auto* object = get_if<Object>()) {
    const auto found = object->find(key.text());
    return found == object->end() ? Value() : found->second;
  }
  if (!key.is<int64_t>()) return {};
  if (is<std::string>()) return Value(items()).at(key);
  const List& list = as<List>();
  const int64_t index = key.as<int64_t>() + (key.as<int64_t>() < 0 ? std::ssize(list) : 0);
  return index >= 0 && index < std::ssize(list) ? list[index] : Value();
}

Value Value::slice(const Value& start, const Value& stop, const Value& step) const {
  const List all = items();
  const int64_t stride = step.is<None>() ? 1 : step.as<int64_t>();
  if (stride == 0) reject("a slice cannot have a step of 0");
  const int64_t low = stride > 0 ? 0 : -1;
  const int64_t high = low + std::ssize(all);
  const auto bound = [&](const Value& given, int64_t fallback) {
    if (given.is<None>()) return fallback;
    return std::clamp(given.as<int64_t>() + (given.as<int64_t>() < 0 ? std::ssize(all) : 0), low, high);
  };
  const int64_t end = bound(stop, stride > 0 ? high : low);
  List part;
  for (int64_t i = bound(start, stride > 0 ? low : high); stride > 0 ? i < end : i > end; i += stride) {
    part.push_back(all[i]);
  }
  return is<std::string>() ? apply_filter("join", part, {}) : part;
}

bool Value::contains(const Value& part) const {
  if (const auto* text = get_if<std::string>()) return text->contains(part.as<std::string>());
  if (const auto* object = get_if<Object>()) return object->contains(part.text());
  return std::ranges::contains(items(), part);
}

bool Value::operator==(const Value& other) const {
  if (data_.index() != other.data_.index()) return false;
  if (is<std::string>()) return as<std::string>() == other.as<std::string>();
  if (is<List>()) return as<List>() == other.as<List>();
  if (is<Object>()) return as<Object>() == other.as<Object>();
  return data_ == other.data_;
}

}  // namespace quern::trainers::jinja
