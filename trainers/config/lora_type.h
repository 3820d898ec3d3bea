#pragma once

#include <quern/nn/lora/options.h>
#include <quern/trainers/config/suggest.h>
#include <quern/trainers/config/types.h>

namespace quern::trainers::types {

/// The type of model.lora, whose fields are all optional. It throws for a bad field, so as to name it.
struct Lora {
  using Type = nn::LoraOptions;

  static std::string expects() { return "{r, alpha, dropout, target_modules}"; }

  static std::optional<Type> read(const Value& value) {
    if (value.kind != Value::Kind::map) return std::nullopt;
    Type lora;
    for (const Value& item : value.items) {
      const std::string path = "model.lora." + item.name;
      const auto take = [&](const auto& type) {
        const auto parsed = type.read(item);
        if (!parsed) reject("{}: {} is {}, but must be {}", item.origin, path, item, type.expects());
        return *parsed;
      };
      if (item.name == "r") {
        lora.r = take(Count{1, 4096});
      } else if (item.name == "alpha") {
        lora.alpha = take(Real{.positive = true});
      } else if (item.name == "dropout") {
        lora.dropout = take(Real{.below_one = true});
      } else if (item.name == "target_modules") {
        lora.target_modules = take(List<Text>{{"a name"}});
      } else {
        reject_unknown_key(
            item.origin, path,
            {"model.lora", "model.lora.r", "model.lora.alpha", "model.lora.dropout", "model.lora.target_modules"});
      }
    }
    return lora;
  }

  static std::string write(const Type& lora) {
    return fmt::format("{{r: {}, alpha: {}, dropout: {}, target_modules: {}}}", lora.r,
                       lora.alpha.value_or(static_cast<double>(lora.r)), lora.dropout,
                       List<Text>{}.write(lora.target_modules));
  }
};

}  // namespace quern::trainers::types
