#pragma once

#include <string_view>
#include <typeinfo>

#include <quern/core/error.h>

namespace quern {

/// Runs `work`, and adds to a plain Error from it the op whose backward it is, if any, and the module, unless one
/// further in is named already. Other exceptions keep their type, since callers act on that.
auto blaming(const char* op, std::string_view module, const auto& work) {
  try {
    return work();
  } catch (const Error& error) {
    if (typeid(error) != typeid(Error)) throw;
    const std::string_view message = error.what();
    const bool adds_module = !module.empty() && message.rfind(" (in module ") == std::string_view::npos;
    fail("{}{}{}", op != nullptr ? fmt::format("backward of {}: ", op) : "", message,
         adds_module ? fmt::format(" (in module {})", module) : "");
  }
}

}  // namespace quern
