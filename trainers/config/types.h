// The types that a key can have. Each says what it `expects`, can `read` a value, giving nothing for a bad one, and
// can `write` YAML that reads back the same.
#pragma once

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <filesystem>
#include <limits>
#include <span>
#include <utility>

#include <fmt/ranges.h>

#include <quern/core/process.h>
#include <quern/trainers/config/config.h>
#include <quern/trainers/config/value.h>

namespace quern::trainers::types {

struct Flag {
  using Type = bool;

  static std::string expects() { return "true or false"; }
  static std::optional<bool> read(const Value& value) { return value.as_bool(); }
  static std::string write(bool flag) { return fmt::to_string(flag); }
};

struct Count {
  using Type = int64_t;
  int64_t min = 1;
  int64_t max = 1'000'000'000;

  std::string expects() const { return fmt::format("a whole number from {} to {:.3g}", min, static_cast<double>(max)); }
  std::optional<int64_t> read(const Value& value) const {
    const auto count = value.as_integer();
    return count && *count >= min && *count <= max ? count : std::nullopt;
  }
  static std::string write(int64_t count) { return fmt::to_string(count); }
};

/// Never negative. The bounds also hold after rounding to the float that the kernels get.
struct Real {
  using Type = double;
  bool positive = false;
  bool below_one = false;

  std::string expects() const {
    return fmt::format("a number {}{}", positive ? "above 0" : "of at least 0", below_one ? " and below 1" : "");
  }
  std::optional<double> read(const Value& value) const {
    const auto real = value.as_real();
    if (!real || *real < 0 || *real > std::numeric_limits<float>::max()) return std::nullopt;
    const auto rounded = static_cast<float>(*real);
    return (positive && rounded == 0) || (below_one && rounded >= 1) ? std::nullopt : real;
  }
  static std::string write(double real) { return fmt::to_string(real); }
};

/// Such as 3h50m. A bare number is refused: Slurm would take it for minutes, and most else for seconds.
struct Duration {
  using Type = Seconds;
  static constexpr std::array<std::pair<std::string_view, double>, 5> units{
      {{"d", 86400}, {"h", 3600}, {"m", 60}, {"s", 1}, {"ms", 1e-3}}};

  static std::string expects() { return "a time above 0 in d, h, m, s or ms, such as 90s or 3h50m"; }
  static std::optional<Seconds> read(const Value& value) {
    double total = 0;
    for (std::string_view rest = value.text; !rest.empty();) {
      double count = -1;
      rest.remove_prefix(std::from_chars(rest.begin(), rest.end(), count).ptr - rest.begin());
      const std::string_view name = rest.substr(0, rest.find_first_of("0123456789 "));
      const auto* unit = std::ranges::find(units, name, [](const auto& each) { return each.first; });
      if (count < 0 || unit == units.end()) return std::nullopt;
      total += count * unit->second;
      rest.remove_prefix(std::min(rest.find_first_not_of(' ', name.size()), rest.size()));
    }
    return total > 0 && total < 1e9 ? std::optional(Seconds(total)) : std::nullopt;
  }
  static std::string write(Seconds time) {
    return std::fmod(time.count(), 60) == 0 ? fmt::format("{}m", time.count() / 60) : fmt::format("{}s", time.count());
  }
};

struct Text {
  using Type = std::string;
  std::string what;

  std::string expects() const { return what; }
  static std::optional<std::string> read(const Value& value) {
    return value.is_scalar() && !value.text.empty() ? std::optional(value.text) : std::nullopt;
  }
  static std::string write(const std::string& text) { return quote(text); }
};

/// A shell strips the quotes of "\n", and YAML then takes the backslash as it stands.
struct Separator {
  using Type = std::string;

  static std::string expects() { return R"(a text, with escapes only in double quotes: '"\n"' in a shell)"; }
  static std::optional<std::string> read(const Value& value) {
    const bool lost_its_quotes = value.kind == Value::Kind::plain && value.text.contains('\\');
    return value.is_scalar() && !lost_its_quotes ? std::optional(value.text) : std::nullopt;
  }
  static std::string write(const std::string& text) { return quote(text); }
};

struct Path {
  using Type = std::filesystem::path;
  Text text;

  std::string expects() const { return text.expects(); }
  static std::string write(const Type& path) { return Text::write(path); }
  static std::optional<Type> read(const Value& value) {
    if (value.text.starts_with('$') || value.text.contains("${"))
      reject("{}: {} is not expanded; give it in an override, where the shell does that", value.origin, value.text);
    const std::string home(environment_variable("HOME"));
    if (value.text.starts_with("~/") && !home.empty()) return home + value.text.substr(1);
    return Text::read(value);
  }
};

/// A path or glob, alone or as {path, weight}.
struct WeightedPath {
  using Type = DataEntry;

  static std::string expects() { return "a path or glob, or {path, weight} with a weight above 0"; }
  static std::optional<DataEntry> read(const Value& value) {
    DataEntry entry{Path::read(value).value_or("")};
    for (const Value& item : value.items) {
      if (item.name == "path") {
        entry.path = Path::read(item).value_or("");
      } else {
        entry.weight = Real{.positive = true}.read(item);
        if (item.name != "weight" || !entry.weight) return std::nullopt;
      }
    }
    return entry.path.empty() ? std::nullopt : std::optional(entry);
  }
  static std::string write(const DataEntry& entry) {
    const std::string path = Path::write(entry.path);
    return entry.weight ? fmt::format("{{path: {}, weight: {}}}", path, *entry.weight) : path;
  }
};

template <class T>
struct Choice {
  using Type = T;
  std::vector<std::pair<std::string, T>> options;

  Choice(std::initializer_list<std::pair<std::string, T>> list) : options(list) {}

  std::string expects() const {
    std::string names = options.front().first;
    for (size_t i = 1; i < options.size(); ++i) names += (i + 1 < options.size() ? ", " : " or ") + options[i].first;
    return names;
  }
  std::optional<T> read(const Value& value) const {
    for (const auto& [name, option] : options) {
      if (name == value.text) return std::make_optional(option);
    }
    return std::nullopt;
  }
  std::string write(const T& chosen) const {
    for (const auto& [name, option] : options) {
      if (option == chosen) return name;
    }
    fail("a config holds a value that is not {}", expects());
  }
};

/// A flag, or `auto`.
struct Switch {
  using Type = std::optional<bool>;

  static std::string expects() { return "auto, " + Flag::expects(); }
  static std::optional<Type> read(const Value& value) {
    const Type flag = Flag::read(value);
    return flag || value.text == "auto" ? std::make_optional(flag) : std::nullopt;
  }
  static std::string write(const Type& flag) { return flag ? Flag::write(*flag) : "auto"; }
};

/// A count, or `all` for no limit.
struct Limit {
  using Type = std::optional<int64_t>;

  static std::string expects() { return "all, or " + Count{}.expects(); }
  static std::optional<Type> read(const Value& value) {
    const Type count = Count{}.read(value);
    return count || value.text == "all" ? std::make_optional(count) : std::nullopt;
  }
  static std::string write(const Type& limit) { return limit ? Count::write(*limit) : "all"; }
};

/// A lone item counts as a list of one.
template <class Item>
struct List {
  using Type = std::vector<typename Item::Type>;
  Item item;
  size_t size = 0;  ///< 0 for any

  std::string expects() const {
    return size == 0 ? item.expects() + ", or a list of them"
                     : fmt::format("a list of {}, each {}", size, item.expects());
  }
  std::optional<Type> read(const Value& value) const {
    Type list;
    for (const Value& each : value.kind == Value::Kind::list ? std::span(value.items) : std::span(&value, 1)) {
      const auto element = item.read(each);
      if (!element) return std::nullopt;
      list.push_back(*element);
    }
    return size == 0 || list.size() == size ? std::optional(list) : std::nullopt;
  }
  std::string write(const Type& list) const {
    std::vector<std::string> items;
    for (const auto& element : list) items.push_back(item.write(element));
    return fmt::format("[{}]", fmt::join(items, ", "));
  }
};

}  // namespace quern::trainers::types
