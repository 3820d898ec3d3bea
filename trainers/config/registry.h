// Models from outside Quern, which a config names by `model.model_type`.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <variant>

#include <quern/core/error.h>
#include <quern/nn/model.h>

namespace quern::trainers {

/// The `model` section of a config, with the defaults filled in. `vocab_size` is always there.
struct ModelKeys {
  using Value = std::variant<bool, int64_t, double, std::string>;

  /// T is the type of the key's default.
  template <class T>
  T get(const std::string& name) const {
    const auto found = values.find(name);
    require(found != values.end() && std::holds_alternative<T>(found->second),
            "model.{} was not registered with a default of the type that is asked for", name);
    return std::get<T>(found->second);
  }

  std::map<std::string, Value> values;
};

struct RegisteredModel {
  /// Its own keys. A config may give no others, and must keep to these types.
  std::map<std::string, ModelKeys::Value> defaults;
  /// The model takes token ids [samples, seq], and gives the summed loss of the targets that are not negative.
  std::function<std::unique_ptr<nn::Chain>(const ModelKeys&)> make;
};

/// Call it before `run_command_line`. The name must be new, and no built-in family's.
void register_model(const std::string& model_type, RegisteredModel model);
/// By `model_type`.
const std::map<std::string, RegisteredModel>& registered_models();
/// Whether Quern itself has this `model_type`.
bool is_family(const std::string& model_type);

}  // namespace quern::trainers
