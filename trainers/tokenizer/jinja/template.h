// As much of Jinja as chat templates use for conversations without tools. The rest is refused by name.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include <quern/trainers/tokenizer/jinja/expression.h>

namespace quern::trainers::jinja {

struct Rendering {
  /// One turn of a loop, and the part of the text that it wrote.
  struct Iteration {
    Value item;
    size_t begin;
    size_t end;
  };

  std::string text;
  std::vector<Iteration> iterations;
  Scopes scopes;
  int64_t line = 0;
};

enum class Flow : uint8_t { onward, next_item, leave_loop };
using Statement = std::function<Flow(Rendering&)>;

/// Every InputError starts with the line of the template.
class Template {
 public:
  explicit Template(std::string_view source);

  Rendering render(Object variables) const;

 private:
  Statement body_;
};

}  // namespace quern::trainers::jinja
