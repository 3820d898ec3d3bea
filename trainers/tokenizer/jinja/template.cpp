#include <utility>

#include <quern/trainers/tokenizer/jinja/template.h>

namespace quern::trainers::jinja {
namespace {

using Kind = Token::Kind;

constexpr int max_depth = 200;

struct Loop {
  std::vector<std::string> names;
  Expression list;
  Expression filter;
  Statement body;
  Statement otherwise;

  Object bind(const Value& item) const {
    if (names.size() == 1) return {{names[0], item}};
    Object scope;
    for (int64_t i = 0; i < std::ssize(names); ++i) scope[names[i]] = item.at(i);
    return scope;
  }

  Flow operator()(Rendering& out) const {
    List items = list(out.scopes).items();
    std::erase_if(items, [&](const Value& item) {
      if (!filter) return false;
      out.scopes.push_back(bind(item));
      const bool kept = filter(out.scopes).is_true();
      out.scopes.pop_back();
      return !kept;
    });
    if (items.empty() && otherwise) return otherwise(out);

    const int64_t count = std::ssize(items);
    for (int64_t i = 0; i < count; ++i) {
      out.scopes.push_back(bind(items[i]));
      out.scopes.back()["loop"] = Object{{"index0", i},
                                         {"index", i + 1},
                                         {"revindex0", count - i - 1},
                                         {"revindex", count - i},
                                         {"first", i == 0},
                                         {"last", i + 1 == count},
                                         {"length", count},
                                         {"previtem", i > 0 ? items[i - 1] : Value()},
                                         {"nextitem", i + 1 < count ? items[i + 1] : Value()}};
      const size_t begin = out.text.size();
      const Flow flow = body(out);
      out.iterations.push_back({items[i], begin, out.text.size()});
      out.scopes.pop_back();
      if (flow == Flow::leave_loop) break;
    }
    return Flow::onward;
  }
};

/// Values are immutable, so the namespace is replaced in the scope that holds it.
void set_attribute(Scopes& scopes, const std::string& name, const std::string& attribute, Value value) {
  Object space = look_up(scopes, name).as<Object>();
  space[attribute] = std::move(value);
  size_t holder = scopes.size() - 1;
  while (!scopes[holder].contains(name)) --holder;
  scopes[holder][name] = std::move(space);
}

class Parser {
 public:
  explicit Parser(std::string_view source) : tokens_(source) {}

  Statement all() {
    Statement body = block();
    if (tokens_.peek().kind != Kind::end) {
      tokens_.take();
      tokens_.refuse();
    }
    return body;
  }

 private:
  /// Stops before a tag that ends or continues the statement around it.
  Statement block() {
    std::vector<std::pair<int64_t, Statement>> statements;
    while (tokens_.peek().kind != Kind::end && !at_end_of_block()) {
      const int64_t line = tokens_.peek().line;
      statements.emplace_back(line, statement());
    }
    return [statements = std::move(statements)](Rendering& out) {
      for (const auto& [line, statement] : statements) {
        out.line = line;
        if (const Flow flow = statement(out); flow != Flow::onward) return flow;
      }
      return Flow::onward;
    };
  }

  bool at_end_of_block() const {
    return tokens_.peek().kind == Kind::statement &&
           (tokens_.is("elif", 1) || tokens_.is("else", 1) || tokens_.peek(1).text.starts_with("end"));
  }

  /// Closes the current tag, reads a block, and opens the tag after it.
  Statement body() {
    tokens_.expect_close();
    if (++depth_ > max_depth) tokens_.refuse();
    Statement inner = block();
    --depth_;
    tokens_.take();
    return inner;
  }

  Statement statement() {
    const Token& token = tokens_.take();
    if (token.kind == Kind::text) {
      return write([text = Value(token.text)](const Scopes&) { return text; });
    }
    Statement result = token.kind == Kind::output ? write(parse_expression(tokens_)) : control();
    tokens_.expect_close();
    return result;
  }

  static Statement write(Expression value) {
    return [value = std::move(value)](Rendering& out) {
      out.text += value(out.scopes).text();
      return Flow::onward;
    };
  }

  Statement control() {
    if (tokens_.accept("if")) return branch();
    if (tokens_.accept("for")) return loop();
    if (tokens_.accept("set")) return assignment();
    if (tokens_.accept("break")) return [](Rendering&) { return Flow::leave_loop; };
    if (tokens_.accept("continue")) return [](Rendering&) { return Flow::next_item; };
    tokens_.expect("generation");  // transformers' mark for scored text, which writes nothing
    Statement inner = body();
    tokens_.expect("endgeneration");
    return inner;
  }

  Statement branch() {
    std::vector<std::pair<Expression, Statement>> cases;
    do {
      Expression condition = parse_expression(tokens_);
      cases.emplace_back(std::move(condition), body());
    } while (tokens_.accept("elif"));
    if (tokens_.accept("else")) cases.emplace_back(nullptr, body());
    tokens_.expect("endif");
    return [cases = std::move(cases)](Rendering& out) {
      for (const auto& [condition, inner] : cases) {
        if (!condition || condition(out.scopes).is_true()) return inner(out);
      }
      return Flow::onward;
    };
  }

  Statement loop() {
    Loop loop;
    do {
      loop.names.push_back(tokens_.take_name());
    } while (tokens_.accept(","));
    tokens_.expect("in");
    loop.list = parse_expression(tokens_, false);
    if (tokens_.accept("if")) loop.filter = parse_expression(tokens_);
    loop.body = body();
    if (tokens_.accept("else")) loop.otherwise = body();
    tokens_.expect("endfor");
    return loop;
  }

  Statement assignment() {
    const std::string name = tokens_.take_name();
    const std::string attribute = tokens_.accept(".") ? tokens_.take_name() : "";
    tokens_.expect("=");
    return [name, attribute, expression = parse_expression(tokens_)](Rendering& out) {
      Value value = expression(out.scopes);
      if (attribute.empty()) {
        out.scopes.back()[name] = std::move(value);
      } else {
        set_attribute(out.scopes, name, attribute, std::move(value));
      }
      return Flow::onward;
    };
  }

  Tokens tokens_;
  int depth_ = 0;
};

}  // namespace

Template::Template(std::string_view source) : body_(Parser(source).all()) {}

Rendering Template::render(Object variables) const {
  Rendering out;
  out.scopes.push_back(std::move(variables));
  try {
    body_(out);
  } catch (const InputError& error) {
    reject("line {}: {}", out.line, error.what());
  }
  return out;
}

}  // namespace quern::trainers::jinja
