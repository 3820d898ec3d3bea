#pragma once

#include <stdexcept>
#include <utility>

#include <fmt/core.h>

namespace quern {

/// Any failure that Quern reports.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A config, file or argument that the user must correct. `train` exits with status 2 on these.
class InputError : public Error {
 public:
  using Error::Error;
};

template <class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> message, Args&&... args) {
  throw Error(fmt::format(message, std::forward<Args>(args)...));
}

template <class... Args>
void require(bool holds, fmt::format_string<Args...> message, Args&&... args) {
  if (!holds) fail(message, std::forward<Args>(args)...);
}

template <class... Args>
[[noreturn]] void reject(fmt::format_string<Args...> message, Args&&... args) {
  throw InputError(fmt::format(message, std::forward<Args>(args)...));
}

/// Base of the fmt::formatter of any type that has a `to_string`.
struct FormatsAsString {
  static constexpr auto parse(fmt::format_parse_context& context) { return context.begin(); }
  static auto format(const auto& value, fmt::format_context& context) {
    return fmt::format_to(context.out(), "{}", to_string(value));
  }
};

}  // namespace quern
