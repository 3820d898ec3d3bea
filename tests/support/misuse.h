#pragma once

#include <functional>
#include <string>
#include <vector>

#include "compare.h"

namespace quern::testing {

struct Refusal {
  std::string message;  ///< a part of the error that it must get
  std::function<void()> commit;
};

inline void expect_refused(const std::vector<Refusal>& table) {
  for (const auto& [message, commit] : table) EXPECT_TRUE(fails_with(message, commit)) << message;
}

}  // namespace quern::testing
