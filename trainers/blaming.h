#pragma once

#include <string_view>

#include <quern/core/error.h>

namespace quern::trainers {

/// Runs `work`, and puts the name of a file or a key before the message of an InputError.
auto blaming(std::string_view culprit, const auto& work) {
  try {
    return work();
  } catch (const InputError& error) {
    reject("{}: {}", culprit, error.what());
  }
}

}  // namespace quern::trainers
