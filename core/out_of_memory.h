#pragma once

#include <cstdint>
#include <string>

#include <quern/core/error.h>

namespace quern {

class OutOfMemory : public Error {
 public:
  OutOfMemory(const std::string& message, int64_t used) : Error(message), used_(used) {}
  /// The bytes that were in live tensors, before unwinding freed any.
  int64_t used() const { return used_; }

 private:
  int64_t used_;
};

}  // namespace quern
