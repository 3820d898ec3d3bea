#pragma once

#include <functional>
#include <vector>

#include <quern/trainers/tokenizer/jinja/lexer.h>
#include <quern/trainers/tokenizer/jinja/value.h>

namespace quern::trainers::jinja {

/// Variables, the innermost last.
using Scopes = std::vector<Object>;
using Expression = std::function<Value(const Scopes&)>;

Value look_up(const Scopes& scopes, std::string_view name);

/// Without `conditional`, it stops before an `if`, as the list of a `for` does.
Expression parse_expression(Tokens& tokens, bool conditional = true);

}  // namespace quern::trainers::jinja
