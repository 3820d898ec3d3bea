// What is written from the table of keys: the resolved config, the help and the reference.
#include <array>

#include <fmt/ranges.h>

#include <quern/trainers/config/config.h>
#include <quern/trainers/config/keys.h>
#include <quern/trainers/config/registry.h>

namespace quern::trainers {
namespace {

constexpr std::array model_notes{
    "Any other key here is one of Hugging Face's, such as model_type or hidden_size, and overrides the config.json.",
    "In a program that calls register_model, model_type may also name that model, which has keys of its own."};

std::string describe_registered() {
  std::string text;
  for (const auto& [name, model] : registered_models()) {
    text += fmt::format("  with model_type: {}\n", name);
    for (const auto& [key, fallback] : model.defaults) {
      const std::string shown = std::visit([](const auto& value) { return fmt::format("{}", value); }, fallback);
      text += fmt::format("    model.{} (default: {})\n", key, shown);
    }
  }
  return text;
}

/// Joins `heading(section)` and `entry(key)` over all keys.
std::string describe(Config config, const auto& heading, const auto& entry) {
  std::string text;
  std::string section;
  for (const Key& key : keys_of(config)) {
    if (section_of(key.path) != section) {
      section = section_of(key.path);
      text += (text.empty() ? "" : "\n") + heading(section);
    }
    text += entry(key);
  }
  return text;
}

}  // namespace

std::string to_yaml(const Config& config) {
  const auto heading = [&](const std::string& section) {
    std::string text = section + ":\n";
    if (section != "model") return text;
    for (const auto& [name, json] : config.model.inline_keys) text += fmt::format("  {}: {}\n", name, json);
    return text;
  };
  return describe(config, heading, [&](const Key& key) {
    const auto value = key.write();
    return value && key.applies_to(config) ? fmt::format("  {}: {}\n", name_of(key.path), *value) : "";
  });
}

std::string config_help() {
  const auto heading = [](const std::string& section) {
    return section == "model" ? fmt::format("model:\n  {}\n{}", fmt::join(model_notes, "\n  "), describe_registered())
                              : section + ":\n";
  };
  return describe({}, heading, [](const Key& key) {
    return fmt::format("  {:<28}{} ({}{})\n      {}\n", key.path, key.expects, key.has_default() ? "default: " : "",
                       key.fallback, key.help);
  });
}

std::string config_reference() {
  const auto heading = [](const std::string& section) {
    return fmt::format("## {}\n\n{}| key | default | value | meaning |\n| --- | --- | --- | --- |\n", section,
                       section == "model" ? fmt::format("{}\n\n", fmt::join(model_notes, "\n")) : "");
  };
  constexpr const char* introduction = R"(# Config reference

```
build/train CONFIG.yaml [MORE.yaml ...] [section.key=value ...]
```

Later files win over earlier ones, and overrides over all, also field by field in `model.lora`; an override's value is
YAML. Relative paths start at the working folder. `train` exits with 0 when it is done or has stopped cleanly, 2 for a
bad config or input, and 1 for any other failure. `train keys --markdown` prints this page.

)";
  return introduction + describe({}, heading, [](const Key& key) {
           return fmt::format("| `{}` | {} | {} | {} |\n", key.path,
                              key.has_default() ? "`" + key.fallback + "`" : key.fallback, key.expects, key.help);
         });
}

}  // namespace quern::trainers
