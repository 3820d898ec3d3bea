// A recursive descent, from the loosest operator to the tightest, that builds closures.
#include <algorithm>
#include <array>
#include <utility>

#include <quern/trainers/tokenizer/jinja/expression.h>

namespace quern::trainers::jinja {
namespace {

using Kind = Token::Kind;

/// A name is empty for a positional argument.
using ArgumentList = std::vector<std::pair<std::string, Expression>>;

Arguments evaluate(const ArgumentList& list, const Scopes& scopes) {
  Arguments arguments;
  for (const auto& [name, expression] : list) {
    if (name.empty()) {
      arguments.positional.push_back(expression(scopes));
    } else {
      arguments.named[name] = expression(scopes);
    }
  }
  return arguments;
}

Expression constant(Value value) {
  return [value = std::move(value)](const Scopes&) { return value; };
}

Expression negation(Expression operand) {
  return [operand = std::move(operand)](const Scopes& scopes) { return Value(!operand(scopes).is_true()); };
}

Expression operation(std::string name, Expression left, Expression right) {
  return [name = std::move(name), left = std::move(left), right = std::move(right)](const Scopes& scopes) {
    Value first = left(scopes);
    if (name == "and" || name == "or") return first.is_true() == (name == "or") ? first : right(scopes);
    return apply_operator(name, first, right(scopes));
  };
}

/// Applies a filter, a test or a method.
template <auto Apply>
Expression application(std::string name, Expression subject, ArgumentList list) {
  return [name = std::move(name), subject = std::move(subject), list = std::move(list)](const Scopes& scopes) {
    return Value(Apply(name, subject(scopes), evaluate(list, scopes)));
  };
}

class Parser {
 public:
  explicit Parser(Tokens& tokens) : tokens_(tokens) {}

  Expression conditional() {
    Expression value = binary(0);
    if (!tokens_.accept("if")) return value;
    Expression condition = binary(0);
    Expression otherwise = tokens_.accept("else") ? conditional() : constant({});
    return [value = std::move(value), condition = std::move(condition), otherwise = std::move(otherwise)](
               const Scopes& scopes) { return condition(scopes).is_true() ? value(scopes) : otherwise(scopes); };
  }

  Expression binary(size_t level) {
    constexpr size_t comparison = 2;
    static const std::vector<std::vector<std::string_view>> levels{
        {"or"}, {"and"}, {"==", "!=", "<", "<=", ">", ">=", "in", "not"}, {"+", "-"}, {"~"}, {"*", "/", "//", "%"}};
    if (level == levels.size()) return filtered();
    if (level == comparison && tokens_.accept("not")) return negation(binary(level));
    Expression left = binary(level + 1);
    for (int count = 0; std::ranges::any_of(levels[level], [&](auto word) { return tokens_.is(word); }); ++count) {
      if (level == comparison && count > 0) tokens_.refuse();  // a < b < c is not (a < b) < c
      std::string name = tokens_.take().text;
      if (name == "not") {
        tokens_.expect("in");
        name = "not in";
      }
      left = operation(name, std::move(left), binary(level + 1));
    }
    return left;
  }

 private:
  Expression filtered() {
    Expression value = tokens_.accept("-") ? operation("-", constant(int64_t{0}), accessed()) : accessed();
    while (tokens_.is("|") || tokens_.is("is")) {
      const bool is_test = tokens_.take().text == "is";
      const bool negated = is_test && tokens_.accept("not");
      const std::string name = tokens_.take_name();
      ArgumentList list = tokens_.accept("(") ? arguments(")") : ArgumentList();
      if (is_test && list.empty() && (name == "equalto" || name == "eq" || name == "ne" || name == "in")) {
        list.emplace_back("", accessed());
      }
      value = (is_test ? application<apply_test> : application<apply_filter>)(name, std::move(value), std::move(list));
      if (negated) value = negation(std::move(value));
    }
    return value;
  }

  Expression accessed() {
    Expression value = primary();
    while (tokens_.is(".") || tokens_.is("[")) {
      if (tokens_.take().text == "[") {
        value = subscript(std::move(value));
        continue;
      }
      const std::string name = tokens_.take_name();
      value = tokens_.accept("(") ? application<call_method>(name, std::move(value), arguments(")"))
                                  : indexed(std::move(value), constant(name));
    }
    return value;
  }

  static Expression indexed(Expression value, Expression key) {
    return [value = std::move(value), key = std::move(key)](const Scopes& scopes) {
      return value(scopes).at(key(scopes));
    };
  }

  Expression subscript(Expression value) {
    std::array parts{constant(None()), constant(None()), constant(None())};
    size_t count = 0;
    do {
      if (!tokens_.is(":") && !tokens_.is("]")) parts[count] = conditional();
    } while (++count < parts.size() && tokens_.accept(":"));
    tokens_.expect("]");
    if (count == 1) return indexed(std::move(value), parts[0]);
    return [value = std::move(value), parts](const Scopes& scopes) {
      return value(scopes).slice(parts[0](scopes), parts[1](scopes), parts[2](scopes));
    };
  }

  Expression primary() {
    if (tokens_.peek().kind == Kind::string) {
      std::string text;
      while (tokens_.peek().kind == Kind::string) text += tokens_.take().text;
      return constant(text);
    }
    if (tokens_.peek().kind == Kind::number && tokens_.peek().text.size() < 10) {
      return constant(int64_t{std::stoi(tokens_.take().text)});
    }
    if (tokens_.is("(") || tokens_.is("[") || tokens_.is("{")) return bracketed();
    if (tokens_.accept("true") || tokens_.accept("True")) return constant(true);
    if (tokens_.accept("false") || tokens_.accept("False")) return constant(false);
    if (tokens_.accept("none") || tokens_.accept("None")) return constant(None());
    const std::string name = tokens_.take_name();
    if (!tokens_.accept("(")) return [name](const Scopes& scopes) { return look_up(scopes, name); };
    return [name, list = arguments(")")](const Scopes& scopes) { return call_function(name, evaluate(list, scopes)); };
  }

  Expression bracketed() {
    const std::string open = tokens_.take().text;
    ArgumentList list = arguments(open == "(" ? ")" : open == "[" ? "]" : "}");
    if (open == "(" && list.size() == 1) return list[0].second;
    return [is_object = open == "{", list = std::move(list)](const Scopes& scopes) {
      Arguments items = evaluate(list, scopes);
      return is_object ? Value(std::move(items.named)) : Value(std::move(items.positional));
    };
  }

  ArgumentList arguments(std::string_view close) {
    ArgumentList list;
    while (!tokens_.accept(close)) {
      std::string name;
      if (close == "}" || tokens_.is("=", 1)) {
        if (tokens_.peek().kind != (close == "}" ? Kind::string : Kind::word)) tokens_.refuse();
        name = tokens_.take().text;
        tokens_.expect(close == "}" ? ":" : "=");
      }
      list.emplace_back(name, conditional());
      if (!tokens_.is(close)) tokens_.expect(",");
    }
    return list;
  }

  Tokens& tokens_;
};

}  // namespace

Value look_up(const Scopes& scopes, std::string_view name) {
  for (size_t i = scopes.size(); i-- > 0;) {
    if (const auto found = scopes[i].find(name); found != scopes[i].end()) return found->second;
  }
  return {};
}

Expression parse_expression(Tokens& tokens, bool conditional) {
  Parser parser(tokens);
  return conditional ? parser.conditional() : parser.binary(0);
}

}  // namespace quern::trainers::jinja
