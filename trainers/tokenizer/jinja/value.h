// The values of a Jinja template, which behave as Python's do.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include <quern/core/error.h>

namespace quern::trainers::jinja {

class Value;
using List = std::vector<Value>;
using Object = std::map<std::string, Value, std::less<>>;

struct Undefined {
  bool operator==(const Undefined&) const = default;
};
struct None {
  bool operator==(const None&) const = default;
};

/// Immutable. Copies share their content, so a message keeps its identity in any list that is made from another.
class Value {
 public:
  Value() = default;
  Value(None none) : data_(none) {}
  Value(std::same_as<bool> auto flag) : data_(flag) {}
  Value(int64_t number) : data_(number) {}
  Value(std::string text);
  Value(List list);
  Value(Object object);

  template <class T>
  const T* get_if() const {
    if constexpr (std::is_trivially_copyable_v<T>) {
      return std::get_if<T>(&data_);
    } else {
      const auto* shared = std::get_if<std::shared_ptr<const T>>(&data_);
      return shared ? shared->get() : nullptr;
    }
  }
  template <class T>
  bool is() const {
    return get_if<T>() != nullptr;
  }
  template <class T>
  const T& as() const {
    if (!is<T>()) reject("Quern cannot use {} here", kind());
    return *get_if<T>();
  }

  std::string_view kind() const;
  bool is_true() const;
  std::string text() const;
  /// What a loop walks: a list's items or a string's characters.
  List items() const;
  /// Undefined if there is no such key or index.
  Value at(const Value& key) const;
  Value slice(const Value& start, const Value& stop, const Value& step) const;
  bool contains(const Value& part) const;
  bool operator==(const Value& other) const;

 private:
  std::variant<Undefined, None, bool, int64_t, std::shared_ptr<const std::string>, std::shared_ptr<const List>,
               std::shared_ptr<const Object>>
      data_;
};

struct Arguments {
  List positional;
  Object named;

  /// Undefined if there are not so many.
  Value operator[](size_t index) const { return index < positional.size() ? positional[index] : Value(); }
};

// One that Quern lacks is an InputError only when it is reached, since templates need many for tools alone.
Value apply_operator(std::string_view name, const Value& left, const Value& right);
Value apply_filter(std::string_view name, const Value& value, const Arguments& arguments);
bool apply_test(std::string_view name, const Value& value, const Arguments& arguments);
Value call_method(std::string_view name, const Value& value, const Arguments& arguments);
Value call_function(std::string_view name, const Arguments& arguments);

}  // namespace quern::trainers::jinja
